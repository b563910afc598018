"""The refusals that entitlement gives, where more than one place needs them."""

from collections.abc import Sequence
from dataclasses import dataclass

from authsrv.protocol.errors import Refusal
from authsrv.protocol.oauth import grant_types
from authsrv.protocol.reasons import Reason
from authsrv.server.access.facts import ClientFacts, ResourceFacts


@dataclass(eq=False, kw_only=True)
class _NotYet(Refusal):
    scopes: list[str]
    """Those that the grant could then have."""


class NeedsReview(_NotYet):
    """Everything else is in order, but an admin must approve the client first."""


class NeedsSecondFactor(_NotYet):
    """Everything else is in order, but the user must first use a passkey or a second factor."""


def denied(
    description: str, *, reason: Reason, remedy: str, detail: str = "", sent: str = "", expected: str = ""
) -> Refusal:
    return Refusal(
        "access_denied",
        description,
        reason=reason,
        remedy=remedy,
        detail=detail,
        sent=sent,
        expected=expected,
        status=403,
    )


def grant_type_not_allowed(grant_type: str, remedy: str) -> Refusal:
    description = f"This app may not use the grant type {grant_types.SHORT.get(grant_type, grant_type)}."
    return Refusal("unauthorized_client", description, reason="grant type not allowed", remedy=remedy, sent=grant_type)


def resource_not_allowed(client: ClientFacts, resource: ResourceFacts) -> Refusal:
    return Refusal(
        "invalid_target",
        f"This app may not use {resource.url}.",
        reason="resource not allowed for client",
        remedy="Add the resource to those that the client may use.",
        sent=resource.url,
        expected=" ".join(client.only_resources or ()),
    )


def scopes_not_allowed(asked: Sequence[str], allowed: Sequence[str]) -> Refusal:
    return Refusal(
        "invalid_scope",
        "None of the scopes that are asked for may be given.",
        reason="no scope allowed",
        remedy="Add the scopes to those that it may have.",
        sent=" ".join(asked),
        expected=" ".join(allowed),
    )
