"""May this grant go on, and with which scopes?

`judge` is the only answer. Consent, the token endpoint, introspection and reconciliation all ask it, so they cannot
disagree. It is pure: it reads no database and no clock.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from authsrv.protocol import urls
from authsrv.protocol.errors import Refusal
from authsrv.protocol.oauth import grant_types, redirects, scopes
from authsrv.protocol.oauth.policy import PolicyDecision
from authsrv.server import resources
from authsrv.server.access import grant_kinds, refusals
from authsrv.server.access.facts import ClientFacts, Facts, ResourceFacts, UserFacts
from authsrv.server.access.grant_kinds import Ceiling, GrantKind
from authsrv.server.access.refusals import NeedsReview, NeedsSecondFactor, denied
from authsrv.server.accounts.users import MAX_GROUPS
from authsrv.server.core.db.models import Resource, User


@dataclass(frozen=True)
class Entitlement:
    """The terms on which a grant gets its next token."""

    scopes: list[str]
    groups: tuple[str, ...]
    """The user's. `groups_to_claim` picks those that fit into a token."""
    needs_dpop: bool
    refreshable: bool


def judge(facts: Facts) -> Entitlement:
    """Return what the grant may have now, or raise the Refusal that says why it may have nothing."""
    client = facts.client
    kind = grant_kinds.BY_NAME[facts.grant.kind]
    decision = _policy_decision(facts, kind)

    if facts.user and facts.user.disabled:
        raise denied("This account is disabled.", reason="user disabled", remedy="Enable the user.")
    check_enabled(client)
    if facts.user:
        _check_whose_user(facts.user, facts.resource, facts.acting_resource)
    if facts.resource.id == resources.PORTAL:
        return _judge_portal(facts, kind, decision)
    if facts.user:
        _check_groups_fit(facts.user, facts.resource)
        _check_guest(facts.user, facts.resource)
    _check_admins_only(facts.user, facts.resource)
    if not kind.delegated:
        _check_client_may_use_resource(client, facts.resource)
    check_policy(decision, facts.user, facts.resource)
    ceiling = kind.check(facts, decision)
    _check_redirects(facts, decision)
    allowed = _allowed_scopes(facts, kind, decision, ceiling)
    # These two come last, so that nobody is sent for a second factor or to review only to be refused afterwards.
    _check_sign_in(facts, allowed)
    _check_reviewed(decision, allowed)

    return Entitlement(
        scopes=allowed,
        groups=facts.user.groups if facts.user else (),
        needs_dpop=facts.resource.require_dpop or (client.require_dpop and not kind.delegated),
        refreshable=kind.refreshable and grant_types.REFRESH in client.grant_types,
    )


def _judge_portal(facts: Facts, kind: GrantKind, decision: PolicyDecision) -> Entitlement:
    """The portal's own grant opens nothing, as each member has a grant of its own. It ends only for what ends all."""
    client = facts.client
    if kind not in (grant_kinds.CONSENT, grant_kinds.DEVICE):
        raise Refusal(
            "invalid_target",
            "The portal is only for apps that a user approves. Ask for a token to the MCP server's own URL.",
            reason="resource not allowed for client",
            remedy="Give the client the URL of each MCP server that it needs.",
            sent=facts.resource.url,
        )
    grant_kinds.require_grant_type(
        client.grant_types, grant_types.CODE if facts.grant.redirect_uri else grant_types.DEVICE
    )
    if decision.verdict == "deny" and decision.rule:
        # At some member, a rule for a registered client's id may outrank one that denies its redirects.
        may_be_outranked = client.kind == "registered" and decision.rule.pattern != client.id
        if not (may_be_outranked and client.id in facts.rules.rules):
            check_policy(decision, None, None)
    _check_sign_in(facts, [])
    # With no groups in its token, a change of groups never makes the client refresh.
    return Entitlement([], (), client.require_dpop, refreshable=grant_types.REFRESH in client.grant_types)


def deadline(sign_in_ends_at: float | None, user: UserFacts | None) -> float | None:
    """When `judge` will begin to refuse because the sign-in is too old. No token may outlast this."""
    limits = (sign_in_ends_at, user.confirmed_until if user else None)
    return min((limit for limit in limits if limit is not None), default=None)


def groups_to_claim(user: UserFacts, resource: ResourceFacts) -> list[str]:
    """A guard applies tool rules by a token's groups, so every group that those rules name comes first."""
    if len(user.groups) <= MAX_GROUPS:
        return list(user.groups)
    in_rules = set(resource.tool_groups)
    in_limits = {*resource.groups, *(name for names in resource.scope_groups.values() for name in names)}
    by_need = sorted(user.groups, key=lambda name: (name not in in_rules, name not in in_limits))
    return sorted(by_need[:MAX_GROUPS])


def passes_email(user: UserFacts | User, resource: ResourceFacts | Resource) -> bool:
    """Whether tokens have the user's address. An app's addresses are unverified, so only its own resources get them."""
    return resource.pass_email and (user.app or "") == resource.sign_in


def _check_groups_fit(user: UserFacts, resource: ResourceFacts) -> None:
    if len(user.groups) > MAX_GROUPS and len(set(resource.tool_groups).intersection(user.groups)) > MAX_GROUPS:
        raise denied(
            "Your account is in more groups than this MCP server's rules can be applied to. Ask your admin.",
            reason="too many groups",
            remedy=f"Its tool rules may name at most {MAX_GROUPS} of a user's groups. Map several to one local group.",
        )


def _policy_decision(facts: Facts, kind: GrantKind) -> PolicyDecision:
    decision = facts.rules.decide(facts.client.subject, facts.resource, facts.now)
    if kind.delegated and decision.rule is None:
        # An admin listed the exchange pair, which outweighs a default verdict but not a rule.
        return replace(decision, verdict="allow")
    return decision


def check_verdict(decision: PolicyDecision) -> None:
    """The steps of `judge` that refuse every grant of a client at a resource, unless the grant is delegated.

    Reconciliation runs them once for all those grants.
    """
    check_policy(decision, None, None)
    _check_reviewed(decision, [])


def check_enabled(client: ClientFacts) -> None:
    """A step of `judge` that is also run early, so that a disabled client causes no fetch."""
    if client.disabled:
        raise denied("An admin has disabled this app.", reason="client disabled", remedy="Enable the client.")


def check_policy(decision: PolicyDecision, user: UserFacts | None, resource: ResourceFacts | None) -> None:
    """A step of `judge` that is also run early, so that a denied client causes no fetch."""
    if decision.verdict == "deny":
        raise denied(
            "Your admin does not allow this app.",
            reason="denied by rule" if decision.rule else "denied by default",
            remedy="To let it in, remove the rule." if decision.rule else "To let it in, add a rule that allows it.",
            detail=decision.why,
        )
    if user is None:
        return  # Only users have groups. A machine is limited by the resources and scopes that an admin gave it.
    rule = decision.excluding(user.groups)
    if rule:
        raise _outside_the_group(user, rule.groups, may_not_use="app", limit_is_on=f"the rule {rule}")
    if resource and resource.groups and set(resource.groups).isdisjoint(user.groups):
        raise _outside_the_group(user, resource.groups, may_not_use="MCP server", limit_is_on="the resource")


def _outside_the_group(user: UserFacts, groups: Sequence[str], *, may_not_use: str, limit_is_on: str) -> Exception:
    return denied(
        f"Your account is not in a group that may use this {may_not_use}. Ask your admin.",
        reason="user outside the group",
        remedy="Add the user to one of the groups.",
        detail=f"the limit is on {limit_is_on}",
        sent=", ".join(user.groups) or "no groups",
        expected=", ".join(groups),
    )


def _check_admins_only(user: UserFacts | None, resource: ResourceFacts) -> None:
    if resource.admins_only and (user is None or user.role != "admin"):
        raise denied(
            "This MCP server is only for admins, until one of them says who else may use it. Ask your admin.",
            reason="admins only",
            remedy=f"Say who may use it: `authsrv resource set {resource.url}`, with --everyone or --group.",
        )


def _check_guest(user: UserFacts, resource: ResourceFacts) -> None:
    if user.only_resources is None or resource.key in user.only_resources or resource.key == resources.OPENID:
        return
    raise denied(
        "Your account may use only certain MCP servers, and this is not one of them. Ask your admin.",
        reason="guest",
        remedy="A group of theirs lists the servers that they may use. Run `authsrv group set NAME`, with one --only "
        "for this resource and one for each that the list has now.",
        sent=resource.url,
        expected=" ".join(sorted(user.only_resources)) or "none",
    )


def _check_whose_user(user: UserFacts, resource: ResourceFacts, acting: ResourceFacts | None) -> None:
    """A resource admits the users of its own sign-in. An app's resource may also exchange their tokens for ours."""
    exchanged_by_their_app = acting is not None and acting.sign_in == user.app
    if (user.app or "") == resource.sign_in or (exchanged_by_their_app and not resource.sign_in):
        return
    raise denied(
        "This MCP server is for other accounts than the one that you signed in with.",
        reason="user of another sign-in",
        remedy="A resource admits only the users of the app that its --sign-in names, or with none, only ours.",
        sent=f"a user of {user.app or 'authsrv'}",
        expected=f"a user of {resource.sign_in or 'authsrv'}",
    )


def _check_client_may_use_resource(client: ClientFacts, resource: ResourceFacts) -> None:
    if client.only_resources is None or resource.key == resources.OPENID:
        return
    if resource.key not in client.only_resources:
        raise refusals.resource_not_allowed(client, resource)


def _check_redirects(facts: Facts, decision: PolicyDecision) -> None:
    """Apply the two policy switches about redirects. They do not bind a client that an admin added or named."""
    client = facts.client
    options = facts.rules.options
    if not facts.grant.redirect_uri or client.kind == "static":
        return
    if not (options.refuse_loopback_only or options.same_origin_redirects) or decision.names_the_client:
        return
    if options.refuse_loopback_only and all(redirects.parse(uri).kind == "loopback" for uri in client.redirect_uris):
        raise denied(
            "Your admin does not allow apps that run only on your own device.",
            reason="loopback-only client",
            remedy="Add a rule for this client's exact id, or turn refuse-loopback-only off.",
        )
    if options.same_origin_redirects and client.kind == "document":
        redirect = redirects.parse(facts.grant.redirect_uri)
        origin = urls.parse(client.id).origin
        if redirect.kind != "loopback" and (redirect.url is None or redirect.url.origin != origin):
            raise denied(
                "Your admin does not allow apps that send you on to another site.",
                reason="redirect off the origin",
                remedy="Add a rule for this client's exact id, or turn same-origin-redirects off.",
                sent=facts.grant.redirect_uri,
                expected=origin,
            )


def _allowed_scopes(facts: Facts, kind: GrantKind, decision: PolicyDecision, ceiling: Ceiling) -> list[str]:
    """Drop the scopes that may not be given, and refuse if that leaves no access."""
    wanted = facts.grant.scopes
    if kind.shared and not wanted:
        # The resource had no scopes when this grant was made. If it has some now, the next request will want them.
        wanted = list(facts.resource.scopes)
    within_ceiling = [name for name in wanted if ceiling is None or name in ceiling]
    if kind.shared and wanted and not within_ceiling:
        raise refusals.scopes_not_allowed(wanted, ceiling or ())
    allowed = [name for name in within_ceiling if decision.permits(name) and _user_may_have(facts, name)]
    lost_everything = wanted and not allowed
    kept_only_identity = scopes.of_resource(wanted) and not scopes.of_resource(allowed)
    if lost_everything or kept_only_identity:
        raise denied(
            "None of the permissions that the app asks for may be given to it by your account.",
            reason="no scope allowed",
            remedy="Widen the scopes of the rule or the client, or add the user to the scope's group.",
            detail="; ".join(_scope_limits(facts, decision, ceiling, wanted)) or decision.why,
            sent=" ".join(wanted),
        )
    return [name for name in allowed if name in facts.grant.scopes]


def _scope_limits(facts: Facts, decision: PolicyDecision, ceiling: Ceiling, wanted: Sequence[str]) -> Iterator[str]:
    """Each limit that withholds one of these scopes, in words."""
    for rule in decision.withholding(wanted):
        yield f"the rule {rule} gives at most {' '.join(rule.scopes)}"
    if ceiling is not None and not set(wanted) <= set(ceiling):
        yield f"the client may have at most {' '.join(ceiling) or 'no scope'}"
    for name in wanted:
        if facts.user and (groups := groups_lacking(facts.resource.scope_groups, name, facts.user.groups)):
            yield f"{name} needs the group {' or '.join(groups)}"


def _user_may_have(facts: Facts, scope: str) -> bool:
    if scope not in facts.resource.scopes:
        # With an ID token, an app's customers could sign in to the web apps that trust us as their OpenID provider.
        return facts.user is not None and facts.user.app is None and scope in scopes.IDENTITY
    return facts.user is None or not groups_lacking(facts.resource.scope_groups, scope, facts.user.groups)


def groups_lacking(scope_groups: Mapping[str, Sequence[str]], scope: str, held: Sequence[str]) -> Sequence[str]:
    """The groups of which this scope needs one, if none of them is held. Otherwise nothing."""
    groups = scope_groups.get(scope, ())
    return groups if set(groups).isdisjoint(held) else ()


def _check_sign_in(facts: Facts, allowed_scopes: list[str]) -> None:
    sign_in = facts.grant.sign_in
    ends_at = deadline(sign_in.ends_at if sign_in else None, facts.user)
    if ends_at is not None and ends_at <= facts.now:
        raise denied(
            "It is too long since you signed in. Sign in again.",
            reason="sign-in too old",
            remedy="The user must connect again. The identity provider's maximum age says how often.",
        )
    if facts.user is None or (sign_in and sign_in.is_strong):
        return
    if facts.resource.second_factor or facts.rules.options.requires_second_factor(facts.user):
        raise NeedsSecondFactor(
            "access_denied",
            "This needs a sign-in with a passkey or a second factor. Sign in again.",
            reason="second factor required",
            remedy="The user must connect again, and will be asked for one.",
            detail="the resource requires it" if facts.resource.second_factor else "policy requires it of this user",
            status=403,
            scopes=allowed_scopes,
        )


def _check_reviewed(decision: PolicyDecision, allowed_scopes: list[str]) -> None:
    if decision.verdict == "review":
        raise NeedsReview(
            "access_denied",
            "An admin must approve this app before it can connect.",
            reason="needs review",
            remedy="Approve or reject the client: `authsrv review list`.",
            detail=decision.why,
            status=403,
            scopes=allowed_scopes,
        )
