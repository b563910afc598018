"""Attempts at connecting, each with the timeline of its steps. They can only be read."""

from typing import Literal

from pydantic import Field, computed_field
from sqlalchemy import or_, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol.errors import NotFoundError
from authsrv.server import resources
from authsrv.server.access import grant_kinds
from authsrv.server.accounts import users
from authsrv.server.core.db.models import Attempt, AttemptStep, Client, Grant, Resource
from authsrv.server.manage.base import listing
from authsrv.server.manage.base.kind import Kind
from authsrv.server.manage.base.listing import EventSearch, Listing, Moment, Page, View
from authsrv.server.manage.records import calls

_UNANSWERED = ("Consent shown, never answered", "The user closed the page, or has it open still.")
# Where an attempt that simply stopped got to, and what that usually means.
_STOPPED = {
    "registration": (
        "Registered, never sent a user",
        "The client did not open a browser, or it gave up on this server's metadata.",
    ),
    "request": ("Sign-in page shown, nobody signed in", "The user closed the page, or has no account here."),
    "identity provider": (
        "Sent to the identity provider, never came back",
        "The user gave up there, or it showed an error, most often about the redirect URI.",
    ),
    "sign-in": ("Signed in, went no further", "The user was asked for a second factor, and gave none."),
    "policy": _UNANSWERED,
    "withheld scopes": _UNANSWERED,
    "connection": (
        "Sent to a service, never came back",
        "The user gave up there, or it showed an error, most often because it admits only clients that it has listed.",
    ),
    "code": (
        "Code issued, never redeemed",
        "The browser could not reach the client's redirect (it had stopped listening, or runs on another machine), "
        "or the client cannot reach this server's token endpoint.",
    ),
}


class StepView(View):
    name: str
    first_at: Moment
    at: Moment
    times: int
    reference: str
    reason: str | None = Field(description="Set if the step was refused.")
    facts: dict[str, str] = Field(description="Any of description, detail, sent, expected and remedy.")


class AttemptView(View):
    id: str
    updated_at: Moment
    outcome: Literal["connected", "refused", "unfinished"]
    user: str | None
    client_id: str | None
    resource: str | None
    step: str
    reason: str | None
    is_check: bool = Field(description="By its own word, `authsrv check` made it.")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def summary(self) -> str:
        if self.is_check and self.reason:
            return f"A check tried this, to see it refused: {self.reason}"
        if self.outcome == "unfinished":
            return _STOPPED.get(self.step, (f"Stopped after {self.step}",))[0]
        if self.reason:
            return self.reason[:1].upper() + self.reason[1:]
        return "Called a tool" if self.step == "tool call" else "Got a token"


class AttemptDetail(AttemptView):
    steps: list[StepView] = Field([])
    grant_id: str | None = Field(None, description="Set while the attempt's grant lives.")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def usual_meaning(self) -> str | None:
        return _STOPPED[self.step][1] if self.outcome == "unfinished" and self.step in _STOPPED else None


class AttemptSearch(EventSearch):
    outcome: Literal["", "connected", "refused", "unfinished"] = ""


def _search(db: Session, search: AttemptSearch) -> Page[AttemptView]:
    words = search.words
    user = users.find(db, words)
    with_that_reference = db.scalar(
        select(AttemptStep.attempt_id).where(AttemptStep.reference == listing.reference_in(words)).limit(1)
    )
    clients_with_that_name = select(Client.id).where(*listing.containing(search, Client.name))
    anywhere = listing.containing(search, Attempt.id, Attempt.user, Attempt.client_id, Attempt.resource, Attempt.reason)
    # Whatever a stranger can write comes last, so that it cannot hide the attempts that have a reason of that name.
    matching = listing.first_that_matches(
        db,
        search,
        Attempt.id == with_that_reference,
        Attempt.reason == words.lower(),
        Attempt.outcome == words.lower(),
        Attempt.user == (user.name if user else words),
        Attempt.client_id == words,
        Attempt.resource == words,
        Attempt.resource.in_(select(Resource.url).where(resources.named(words))),
        or_(Attempt.client_id.in_(clients_with_that_name), *anywhere),
    )
    query = select(Attempt).where(*matching, *search.within(Attempt.updated_at))
    if search.outcome:
        query = query.where(Attempt.outcome == search.outcome)
    return listing.page(db, AttemptView, query, search, Attempt.updated_at, Attempt.id, newest=True)


KIND = Kind(
    "attempts",
    "Tries at connecting, and why they failed.",
    Listing(AttemptView, _search, "No attempts match.", AttemptSearch),
)


def detail(db: Session, typed: str) -> AttemptDetail:
    """Find an attempt by its id, or by the reference on an error page."""
    wanted = listing.reference_in(typed) or typed.strip().lower()
    referred = select(AttemptStep.attempt_id).where(AttemptStep.reference == wanted)
    attempt = db.scalar(select(Attempt).where(or_(Attempt.id == wanted, Attempt.id.in_(referred))).limit(1))
    if attempt is None:
        if reference := calls.find_reference(db, typed):
            raise NotFoundError(f"{reference} is the reference of a tool call; see `authsrv call list {reference}`")
        raise NotFoundError(f"there is no attempt {typed.strip()!r}; it may have expired")
    steps = [
        StepView.model_validate(step)
        for step in db.scalars(select(AttemptStep).where(AttemptStep.attempt_id == attempt.id))
    ]
    found = AttemptDetail.model_validate(attempt)
    its_grants = select(Grant).where(Grant.attempt_id == attempt.id, Grant.kind != grant_kinds.PORTAL_MEMBER.name)
    grant = db.scalar(its_grants.order_by(Grant.created_at.desc()).limit(1))
    if grant:
        steps += _steps_from_grant(grant)
        if grant.revoked_at is None and grant.expires_at > clock.now():
            found.grant_id = grant.id
    found.steps = sorted(steps, key=lambda step: step.first_at)
    return found


def _steps_from_grant(grant: Grant) -> list[StepView]:
    """Refreshes and the revocation are read from the grant, so that they need not write to the timeline."""

    def step(name: str, at: float, times: int, facts: dict[str, str]) -> StepView:
        return StepView(name=name, first_at=at, at=at, times=times, reference="", reason=None, facts=facts)

    steps = []
    if grant.rotated_at:
        steps.append(step("refresh", grant.rotated_at[0], grant.generation, {}))
    if grant.revoked_at:
        steps.append(step("revocation", grant.revoked_at, 1, {"detail": grant.revoked_why or ""}))
    return steps
