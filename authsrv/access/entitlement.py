"""The one check that consent and every grant type pass before anything is issued."""

from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy.orm import Session

from authsrv import clock, resources
from authsrv.clients import rulebook
from authsrv.core.db.models import Client, Grant, Resource, SignIn, User
from authsrv.protocol import grant_types, patterns, redirects, scopes, urls
from authsrv.protocol.errors import Refusal
from authsrv.protocol.grant_types import Kind
from authsrv.protocol.policy import Decision
from authsrv.protocol.reasons import Reason


class NeedsReview(Refusal):
    """Everything else is in order, but an admin must approve the client first."""


class NeedsSecondFactor(Refusal):
    """Everything else is in order, but the user must first use a passkey or a second factor."""


def denied(
    description: str, *, reason: Reason, remedy: str, detail: str = "", sent: str = "", expected: str = ""
) -> Refusal:
    facts = {"detail": detail, "sent": sent, "expected": expected}
    return Refusal("access_denied", description, reason=reason, remedy=remedy, status=403, **facts)  # type: ignore[arg-type]


def check(
    db: Session,
    user: User | None,
    client: Client,
    resource: Resource,
    redirect_uri: str,
    wanted: Sequence[str],
    how: SignIn | None = None,
    kind: str = Kind.CONSENT,
) -> list[str]:
    """Those of the wanted scopes that this user may give this client now. Refuses if they may give nothing."""
    if user and user.disabled:
        raise denied("This account is disabled.", reason="user disabled", remedy="Enable the user.")
    # In an exchange the operator has listed the pair, which outweighs a default and the client's own limits.
    delegated = kind == Kind.EXCHANGE
    _check_client(client, resource, delegated)
    book = rulebook.load(db)
    decision = book.decide(rulebook.subject(client), resource)
    if delegated and decision.rule is None:
        decision = replace(decision, verdict="allow")
    check_policy(decision, user, resource)
    _check_kind(kind, decision, client, resource)
    if delegated and user is None:
        wanted = _for_a_machine_at_second_hand(resource, wanted)
    _check_redirects(book.options, decision, client, redirect_uri)
    ceiling = None if delegated else client.only_scopes
    if kind in (Kind.MACHINE, Kind.WORKLOAD):  # A machine gets nothing that an admin has not named.
        by_rule = [name for rule in decision.binding for name in rule.scopes]
        ceiling = (client.only_scopes or []) if client.kind == "static" else by_rule
    allowed = [name for name in wanted if decision.permits(name) and _may_have(user, ceiling, resource, name)]
    if (wanted and not allowed) or (scopes.of_resource(wanted) and not scopes.of_resource(allowed)):
        raise denied(
            "None of the permissions that the app asks for may be given to it by your account.",
            reason="no scope allowed",
            remedy="Widen the scopes of the rule or the client, or add the user to the scope's group.",
            detail=decision.why,
            sent=" ".join(wanted),
        )
    _check_sign_in(book.options, user, resource, how)
    if decision.verdict == "review":
        raise NeedsReview(
            "access_denied",
            "An admin must approve this app before it can connect.",
            reason="needs review",
            remedy="Approve or reject the client: `authsrv review list`.",
            detail=decision.why,
            status=403,
        )
    return allowed


def check_grant(db: Session, grant: Grant, wanted: Sequence[str] | None = None) -> list[str]:
    wanted = grant.scopes if wanted is None else wanted
    return check(db, grant.user, grant.client, grant.resource, grant.redirect_uri, wanted, grant.sign_in, grant.kind)


def _for_a_machine_at_second_hand(resource: Resource, wanted: Sequence[str]) -> list[str]:
    """No admin gave it this resource, so it must not get what is kept for some users."""
    open_to_all = [name for name in wanted if not resource.scope_groups.get(name)]
    if resource.groups or resource.second_factor or (wanted and not open_to_all):
        raise denied(
            f"{resource.url} keeps this for certain users, and the caller is a machine.",
            reason="user outside the group",
            remedy="Give the machine's client this resource, and let it call there itself.",
        )
    return open_to_all


def _check_sign_in(options: rulebook.Options, user: User | None, resource: Resource, how: SignIn | None) -> None:
    if (user and user.is_unconfirmed) or (how and how.ends_at and how.ends_at <= clock.now()):
        raise denied(
            "It is too long since you signed in. Sign in again.",
            reason="sign-in too old",
            remedy="The user must connect again. The identity provider's maximum age says how often.",
        )
    if user and (resource.second_factor or options.require_second_factor(user)) and not (how and how.is_strong):
        raise NeedsSecondFactor(
            "access_denied",
            "This needs a sign-in with a passkey or a second factor. Sign in again.",
            reason="second factor required",
            remedy="The user must connect again, and will be asked for one.",
            detail="the resource requires it" if resource.second_factor else "policy requires it of this user",
            status=403,
        )


def check_policy(decision: Decision, user: User | None, resource: Resource | None) -> None:
    """The part that needs nothing but the client's id, and so can come before any fetch."""
    if decision.verdict == "deny":
        raise denied(
            "Your admin does not allow this app.",
            reason="denied by rule" if decision.rule else "denied by default",
            remedy="To let it in, remove the rule." if decision.rule else "To let it in, add a rule that allows it.",
            detail=decision.why,
        )
    if user is None:
        return  # Groups are of users. A machine is limited by the resources and scopes that an admin gave it.
    rule = decision.excluding(user.groups)
    if rule or (resource and resource.groups and set(resource.groups).isdisjoint(user.groups)):
        raise denied(
            f"Your account is not in a group that may use this {'app' if rule else 'MCP server'}. Ask your admin.",
            reason="user outside the group",
            remedy="Add the user to one of the groups.",
            detail=f"the limit is on {f'the rule {rule}' if rule else 'the resource'}",
            sent=", ".join(user.groups) or "no groups",
            expected=", ".join(rule.groups if rule else resource.groups if resource else ()),
        )


def check_enabled(client: Client) -> None:
    if client.disabled:
        raise denied("An admin has disabled this app.", reason="client disabled", remedy="Enable the client.")


def _check_client(client: Client, resource: Resource, delegated: bool) -> None:
    check_enabled(client)
    if (
        not delegated
        and client.only_resources is not None
        and resource.key not in (*client.only_resources, resources.OPENID)
    ):
        raise resource_not_given(client, resource)


def _check_kind(kind: str, decision: Decision, client: Client, resource: Resource) -> None:
    if kind == Kind.CONSENT and grant_types.CODE not in client.grant_types:
        raise not_given(grant_types.CODE, "Give the client that --grant.")
    if kind == Kind.DEVICE:
        check_device(decision, client)
    elif kind == Kind.MACHINE and not acts_as_itself(decision, client):
        raise not_given(
            grant_types.MACHINE, "Give it to a static client with --grant, or to a document by an exact rule."
        )
    elif kind in (Kind.MACHINE, Kind.WORKLOAD) and client.kind == "static" and not client.only_resources:
        raise resource_not_given(client, resource)
    elif kind == Kind.ID_JAG and client.kind == "static" and grant_types.JWT_BEARER not in client.grant_types:
        raise not_given(grant_types.JWT_BEARER, "Give the client --grant id_jag.")
    elif kind == Kind.PERSONAL and (not resource.personal_tokens or resource.require_dpop):
        description, remedy = "This MCP server does not take personal access tokens.", "Allow them for the resource."
        raise denied(description, reason="personal tokens off", remedy=remedy)


def check_device(decision: Decision, client: Client | None) -> None:
    """Anyone can send a victim a code, so the client must both declare this flow and be vouched for."""
    declared = client is None or grant_types.DEVICE in client.grant_types
    if client and client.kind == "registered":  # This flow uses no redirect, so a redirect's host proves nothing.
        decision = replace(
            decision, binding=[rule for rule in decision.binding if not patterns.names_a_host(rule.pattern)]
        )
    if not declared or not (decision.verdict == "trust" or decision.gives(grant_types.DEVICE)):
        raise not_given(
            grant_types.DEVICE, "The client must list it, and be trusted or have a rule with --grant device_code."
        )


def acts_as_itself(decision: Decision, client: Client) -> bool:
    if client.kind == "static":
        return grant_types.MACHINE in client.grant_types
    return client.kind == "document" and decision.gives(grant_types.MACHINE)


def not_given(grant_type: str, remedy: str) -> Refusal:
    description = f"This app may not use the grant type {grant_types.SHORT.get(grant_type, grant_type)}."
    return Refusal("unauthorized_client", description, reason="grant type not allowed", remedy=remedy, sent=grant_type)


def resource_not_given(client: Client, resource: Resource) -> Refusal:
    return Refusal(
        "invalid_target",
        f"This app may not use {resource.url}.",
        reason="resource not allowed for client",
        remedy="Add the resource to those that the client may use.",
        sent=resource.url,
        expected=" ".join(client.only_resources or ()),
    )


def _check_redirects(options: rulebook.Options, decision: Decision, client: Client, redirect_uri: str) -> None:
    rule = decision.rule
    if not redirect_uri or client.kind == "static" or (rule and patterns.is_exact(rule.pattern) and not rule.approved):
        return  # There is no redirect, or an admin has written a rule for this very client.
    if options.refuse_loopback_only and all(redirects.parse(uri).kind == "loopback" for uri in client.redirect_uris):
        raise denied(
            "Your admin does not allow apps that run only on your own device.",
            reason="loopback-only client",
            remedy="Add a rule for this client's exact id, or turn refuse-loopback-only off.",
        )
    if options.same_origin_redirects and client.kind == "document":
        redirect, origin = redirects.parse(redirect_uri), urls.parse(client.id).origin
        if redirect.kind != "loopback" and (redirect.url is None or redirect.url.origin != origin):
            raise denied(
                "Your admin does not allow apps that send you on to another site.",
                reason="redirect off the origin",
                remedy="Add a rule for this client's exact id, or turn same-origin-redirects off.",
                sent=redirect_uri,
                expected=origin,
            )


def _may_have(user: User | None, ceiling: list[str] | None, resource: Resource, scope: str) -> bool:
    groups = resource.scope_groups.get(scope)
    return (
        (scope in resource.scopes or (user is not None and scope in scopes.IDENTITY))
        and (ceiling is None or scope in ceiling)
        and (not groups or user is None or not set(groups).isdisjoint(user.groups))
    )
