"""Personal access tokens. A guard trades one for a short-lived access token, so it needs no checks of its own."""

from functools import partial

from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.core.db.models import Client
from authsrv.core.db.statements import insert_new
from authsrv.core.records import attempts
from authsrv.oauth.call import Call
from authsrv.oauth.grant_types.redemption import Redemption, invalid_grant
from authsrv.oauth.token import grant_rows, tokens
from authsrv.protocol import grant_types

CLIENT_ID = "0" * 24


def client(db: Session) -> Client:
    """They all share one, which an admin can disable or deny like any other."""
    blank = {"redirect_uris": [], "auth_methods": ["none"], "grant_types": [grant_types.PERSONAL]}
    insert_new(db, Client, id=CLIENT_ID, kind="static", name="Personal access tokens", built_in=True, **blank)
    return db.get_one(Client, CLIENT_ID)


def find(db: Session, call: Call, client: Client) -> Redemption:
    grant, remedy = (
        tokens.read_personal_token(db, call.instance, call.params.require("token"), lock=True),
        "The user must make a new one at /account.",
    )
    if grant is None:
        raise invalid_grant("The personal access token is unknown.", reason="unknown personal token", remedy=remedy)
    attempts.about_grant(grant)
    if (grant.ends_at or 0) <= clock.now():
        raise invalid_grant("The personal access token has expired.", reason="grant expired", remedy=remedy)
    spend = partial(attempts.passed, "token", grant.label) if grant.last_used_at is None else lambda: None
    return Redemption(grant, grant.scopes, spend, partial(grant_rows.write, db, grant), binds=False)
