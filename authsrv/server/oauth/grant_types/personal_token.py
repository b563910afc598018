"""Our own grant type for personal access tokens, which users make at /account.

A guard sends one here and gets a short-lived access token, so it needs no checks of its own for them.
"""

from functools import partial

from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol.oauth import grant_types
from authsrv.server.clients import metadata
from authsrv.server.clients.credentials import Credentials
from authsrv.server.core.db.models import Client
from authsrv.server.core.db.statements import insert_new
from authsrv.server.core.records import attempts
from authsrv.server.oauth.client_auth import KnownClient
from authsrv.server.oauth.grant_types.base import GrantType, Redemption, invalid_grant
from authsrv.server.oauth.token import stored_grants, tokens
from authsrv.server.oauth.token.stored_grants import Columns, StoredGrant

_REMEDY = "The user must make a new one at /account."


class PersonalToken(GrantType):
    GRANT_TYPE = grant_types.PERSONAL

    def rate_limit_key(self) -> str:
        """A guard passes on any token that strangers make up. Those must not use up the guard's other requests."""
        return f"{self.request.source.network} personal"

    async def prepare(self) -> None:
        self.request.credentials = Credentials(grant_types.PERSONAL_CLIENT_ID, metadata.NONE)

    def find_grant(self, db: Session, client: KnownClient) -> Redemption:
        grant = tokens.read_personal_token(db, self.request.instance, self.request.params.require("token"), lock=True)
        if grant is None:
            raise invalid_grant(
                "The personal access token is unknown.", reason="unknown personal token", remedy=_REMEDY
            )
        facts = grant.read_facts(db)
        stored_grants.note_attempt(grant, facts)
        if (grant.ends_at or 0) <= clock.now():
            raise invalid_grant("The personal access token has expired.", reason="grant expired", remedy=_REMEDY)
        return Redemption(grant, facts, grant.scopes, partial(_note_first_use, grant))


def _note_first_use(grant: StoredGrant) -> Columns:
    if grant.last_used_at is None:
        attempts.passed("token", grant.label)
    return {}


def ensure_client(db: Session) -> None:
    insert_new(
        db,
        Client,
        id=grant_types.PERSONAL_CLIENT_ID,
        kind="static",
        name="Personal access tokens",
        built_in=True,
        redirect_uris=[],
        auth_methods=[metadata.NONE],
        grant_types=[grant_types.PERSONAL],
    )
