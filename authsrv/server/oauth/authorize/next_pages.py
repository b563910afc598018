"""Everything that can come next in an authorization. `dispatch.py` chooses among them."""

from dataclasses import dataclass

from authsrv.protocol.errors import Refusal
from authsrv.server.core.db.models import Provider, Service
from authsrv.server.oauth.authorize.callback import ReturnableRefusal
from authsrv.server.oauth.authorize.consent import ConsentAnswer
from authsrv.server.oauth.authorize.consent_question import ConsentQuestion


@dataclass(frozen=True)
class AskToSignIn:
    app_name: str
    must_be_fresh: bool = False
    """The client does not accept a sign-in as old as the browser's."""


@dataclass(frozen=True)
class SendToOwnLogin:
    """The resource's users sign in at an app that has its own login."""

    app: Provider


@dataclass(frozen=True)
class AskForSecondFactor:
    refusal: Refusal


@dataclass(frozen=True)
class AwaitReview:
    """An admin must review the client first."""

    label: str
    resource: str
    resource_name: str
    refusal: Refusal
    back: ReturnableRefusal | None


@dataclass(frozen=True)
class AskForConsent:
    question: ConsentQuestion
    problem: str | None = None
    """What was wrong with the user's last answer."""
    last_answer: ConsentAnswer | None = None


@dataclass(frozen=True)
class SendToService:
    """The user has chosen Allow, and must connect this service before the grant is made."""

    service: Service
    scopes: list[str]
    request_id: str
    answer: ConsentAnswer


@dataclass(frozen=True)
class SendToClient:
    url: str


@dataclass(frozen=True)
class SayItIsDone:
    """There is nowhere to go: the client is a device, or has redeemed its code already."""

    is_device: bool
    is_allowed: bool


NextPage = (
    AskToSignIn
    | SendToOwnLogin
    | AskForSecondFactor
    | AwaitReview
    | AskForConsent
    | SendToService
    | SendToClient
    | SayItIsDone
)
