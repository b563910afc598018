"""What each kind of grant needs, beyond what `entitlement` asks of all grants.

A grant type is a way to ask for a token; a kind is what the stored grant rests on. The code and refresh grant types,
for example, both lead to a grant of the kind CONSENT. Kinds are here, below the grant types, because a grant is judged
again whenever an admin changes something, long after its request has gone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from authsrv.protocol.errors import Refusal
from authsrv.protocol.oauth import grant_types, patterns
from authsrv.protocol.oauth.policy import PolicyDecision
from authsrv.server.access import refusals
from authsrv.server.access.facts import ClientFacts, Facts, ProviderFacts, ResourceFacts

Ceiling = Sequence[str] | None
"""The most scopes that a grant may have. None means that there is no limit, and an empty list means no scope."""


@dataclass(frozen=True)
class GrantKind:
    name: str
    """As stored in `grants.kind`."""
    check: Callable[[Facts, PolicyDecision], Ceiling]
    """Refuses a grant that lacks what this kind needs. Otherwise it returns the ceiling on its scopes."""
    refreshable: bool = False
    lasts_until_its_end: bool = False
    """It does not expire for lack of use."""
    shared: bool = False
    """Nobody consents to it. It is made by the first token request, and later requests share it."""
    delegated: bool = False
    """A resource holds its tokens in place of the client, so limits on the client itself do not apply."""


def require_grant_type(of_client: Sequence[str], grant_type: str) -> None:
    if grant_type not in of_client:
        raise refusals.grant_type_not_allowed(grant_type, "Add a static client with that --grant.")


def _check_consent(facts: Facts, decision: PolicyDecision) -> Ceiling:
    require_grant_type(facts.client.grant_types, grant_types.CODE)
    return facts.client.only_scopes


def require_device_flow(client: ClientFacts, decision: PolicyDecision) -> None:
    """Anyone can send a victim a device code, so the client must both declare this flow and have an admin's trust."""
    if client.kind == "registered":
        # This flow uses no redirect, so a rule that matched the host of one proves nothing.
        not_by_host = [rule for rule in decision.binding if not patterns.names_a_host(rule.pattern)]
        decision = replace(decision, binding=not_by_host)
    is_trusted = decision.verdict == "trust" or decision.gives(grant_types.DEVICE)
    if grant_types.DEVICE not in client.grant_types or not is_trusted:
        raise refusals.grant_type_not_allowed(
            grant_types.DEVICE, "The client must list it, and be trusted or have a rule with --grant device_code."
        )


def _check_device(facts: Facts, decision: PolicyDecision) -> Ceiling:
    require_device_flow(facts.client, decision)
    return facts.client.only_scopes


def client_credentials_not_allowed() -> Refusal:
    return refusals.grant_type_not_allowed(
        grant_types.CLIENT_CREDENTIALS, "Give it to a static client with --grant, or to a document by an exact rule."
    )


def _check_machine(facts: Facts, decision: PolicyDecision) -> Ceiling:
    client = facts.client
    if client.kind == "static" and grant_types.CLIENT_CREDENTIALS in client.grant_types:
        return _named_by_an_admin(facts, decision)
    if client.kind == "document" and decision.gives(grant_types.CLIENT_CREDENTIALS):
        return [name for rule in decision.binding for name in rule.scopes]
    raise client_credentials_not_allowed()


def _named_by_an_admin(facts: Facts, decision: PolicyDecision) -> Ceiling:
    """A machine has no user to limit it, so it gets no resource and no scope that an admin has not named."""
    if not facts.client.only_resources:
        raise refusals.resource_not_allowed(facts.client, facts.resource)
    return facts.client.only_scopes or ()


def require_vouching_for_client(provider: ProviderFacts, client_id: str) -> None:
    if client_id not in provider.vouch_clients:
        raise Refusal(
            "access_denied",
            f"{provider.label} may not vouch for this client.",
            reason="client not vouched for",
            remedy="Add it to the identity provider with --vouch-client.",
            sent=client_id,
            expected=" ".join(provider.vouch_clients),
        )


def require_vouching_for_resource(provider: ProviderFacts, resource_key: str) -> None:
    if resource_key not in provider.vouch_resources:
        raise Refusal(
            "access_denied",
            f"{provider.label} may not vouch for this resource.",
            reason="resource not vouched for",
            remedy="Add it to the identity provider with --vouch-resource.",
            sent=resource_key,
            expected=" ".join(provider.vouch_resources),
        )


def _check_id_jag(facts: Facts, decision: PolicyDecision) -> Ceiling:
    client = facts.client
    provider = facts.provider or ProviderFacts("", "A removed identity provider", (), ())
    require_vouching_for_client(provider, client.id)
    require_vouching_for_resource(provider, facts.resource.key)
    if client.kind == "static" and grant_types.JWT_BEARER not in client.grant_types:
        raise refusals.grant_type_not_allowed(grant_types.JWT_BEARER, "Give the client --grant id_jag.")
    return client.only_scopes


def require_exchange_listed(actor: ResourceFacts | None, target: ResourceFacts) -> Sequence[str]:
    """Returns the scopes that are listed for the pair."""
    if actor is None or target.key not in actor.exchanges:
        raise Refusal(
            "invalid_target",
            f"{actor.url if actor else 'A removed MCP server'} may not exchange tokens for {target.url}.",
            reason="exchange not listed",
            remedy="List it: `authsrv resource set URL --exchange TARGET=SCOPE`.",
            sent=target.url,
            expected=" ".join(actor.exchanges) if actor else "",
        )
    return actor.exchanges[target.key]


def _check_exchange(facts: Facts, decision: PolicyDecision) -> Ceiling:
    target = facts.resource
    listed = require_exchange_listed(facts.acting_resource, target)
    if facts.user is not None:
        return listed
    # No admin gave the calling machine this resource, so it must not get what is kept for some users.
    wanted = [name for name in listed if name in facts.grant.scopes]
    only_wants_restricted = bool(wanted) and all(target.scope_groups.get(name) for name in wanted)
    if target.groups or target.second_factor or only_wants_restricted:
        raise refusals.denied(
            f"{target.url} keeps this for certain users, and the caller is a machine.",
            reason="user outside the group",
            remedy="Give the machine's client this resource, and let it call there itself.",
        )
    return [name for name in listed if not target.scope_groups.get(name)]


def _check_personal_token(facts: Facts, decision: PolicyDecision) -> Ceiling:
    if not facts.resource.personal_tokens or facts.resource.require_dpop or facts.resource.sign_in:
        raise refusals.denied(
            "This MCP server does not take personal access tokens.",
            reason="personal tokens off",
            remedy="Allow them for the resource.",
        )
    return facts.client.only_scopes


def _check_command_line(facts: Facts, decision: PolicyDecision) -> Ceiling:
    if facts.resource.require_dpop:
        raise refusals.denied(
            "This MCP server takes only tokens that are bound by DPoP.",
            reason="bad DPoP proof",
            remedy="Sign in with a client that has a key.",
        )
    return facts.client.only_scopes


def _check_portal_member(facts: Facts, decision: PolicyDecision) -> Ceiling:
    """Beyond being a member, it needs just what its parent's kind would need of a direct grant."""
    if facts.resource.served_path is None and not facts.resource.portal:
        raise refusals.denied(
            "This MCP server is not in the portal. Connect to it at its own URL.",
            reason="not in the portal",
            remedy=f"Add it: `authsrv resource set {facts.resource.url} --portal`.",
        )
    return _check_consent(facts, decision) if facts.grant.redirect_uri else _check_device(facts, decision)


CONSENT = GrantKind("consent", _check_consent, refreshable=True)
DEVICE = GrantKind("device", _check_device, refreshable=True)
MACHINE = GrantKind("client credentials", _check_machine, shared=True)
WORKLOAD = GrantKind("workload", _named_by_an_admin, shared=True)
ID_JAG = GrantKind("id-jag", _check_id_jag, shared=True)
EXCHANGE = GrantKind("token exchange", _check_exchange, shared=True, delegated=True)
PERSONAL_TOKEN = GrantKind("personal access token", _check_personal_token, lasts_until_its_end=True)
PORTAL_MEMBER = GrantKind("portal member", _check_portal_member)
COMMAND_LINE = GrantKind("command line", _check_command_line)

_KINDS = (CONSENT, DEVICE, MACHINE, WORKLOAD, ID_JAG, EXCHANGE, PERSONAL_TOKEN, PORTAL_MEMBER, COMMAND_LINE)
BY_NAME = {kind.name: kind for kind in _KINDS}
