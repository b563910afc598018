"""The one check that consent and every grant type pass before anything is issued."""

from collections.abc import Sequence

from sqlalchemy.orm import Session

from authsrv.core.models import Client, Resource, User
from authsrv.protocol.errors import Refusal


def check(db: Session, user: User, client: Client, resource: Resource, wanted: Sequence[str]) -> list[str]:
    """Those of the wanted scopes that this user may give this client now. Refuses if they may give nothing."""
    if user.disabled:
        raise denied("This account is disabled.", reason="user disabled", remedy="Enable the user.")
    if client.disabled:
        raise denied("An admin has disabled this app.", reason="client disabled", remedy="Enable the client.")
    if client.only_resources is not None and resource.key not in client.only_resources:
        raise Refusal(
            "invalid_target",
            f"This app may not use {resource.url}.",
            reason="resource not allowed for client",
            remedy="Add the client again with that --resource.",
            sent=resource.url,
            expected=" ".join(client.only_resources),
            status=403,
        )
    ceiling = resource.scopes if client.only_scopes is None else client.only_scopes
    allowed = [name for name in wanted if name in resource.scopes and name in ceiling]
    if resource.scopes and wanted and not allowed:
        raise denied(
            "None of the permissions that the app asks for may be given to it.",
            reason="no scope allowed",
            remedy="Widen the client's scopes.",
        )
    return allowed


def denied(description: str, *, reason: str, remedy: str, detail: str = "") -> Refusal:
    return Refusal("access_denied", description, reason=reason, remedy=remedy, detail=detail, status=403)
