"""Managing trust policy: rules, the default and the switches."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Annotated, Any

from pydantic import Field
from pydantic.dataclasses import dataclass
from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from authsrv import clock, resources
from authsrv.accounts import users
from authsrv.clients import lookup, registration, rulebook
from authsrv.core.db import state
from authsrv.core.db.models import Client, Group, Resource, RuleRow
from authsrv.core.records import events
from authsrv.manage.effects import Effect, changing_policy
from authsrv.manage.inputs import STRICT, ask, resource_keys, target
from authsrv.protocol import grant_types, patterns, policy, scopes, secret, text
from authsrv.protocol.errors import InputError, NotFoundError, Refusal
from authsrv.protocol.policy import Decision, Rule, Subject

SWITCHES = {
    "registration": ("open", "token", "off"),
    "same-origin-redirects": ("on", "off"),
    "refuse-loopback-only": ("on", "off"),
    "review-changes": ("on", "off"),
    "pushed-requests": ("on", "off"),
    "second-factor-admins": ("on", "off"),
    "second-factor-groups": (),
}


@dataclass(frozen=True, config=STRICT)
class NewRule:
    pattern: Annotated[str, ask("Pattern", "A client id, URL/*, a host, *.domain, loopback or scheme:NAME.")]
    verdict: Annotated[str, Field(title="Verdict", examples=list(policy.VERDICTS))]
    resources: Annotated[Sequence[str], ask("Only for these resources")] = ()
    scopes: Annotated[Sequence[str], ask("At most these scopes")] = ()
    groups: Annotated[Sequence[str], ask("Only for users in these groups")] = ()
    note: Annotated[str, ask("Note")] = ""
    expires: Annotated[str, ask("Expires", "A duration such as 30d, or a date. Empty for never.")] = ""
    approved: Annotated[bool, target("Made by approving a review")] = False
    grants: Annotated[Sequence[str], ask("Also give these grant types", "device_code, or client_credentials.")] = ()


def check(db: Session, wanted: NewRule) -> Rule:
    pattern, verdict = patterns.parse(wanted.pattern), policy.parse_verdict(wanted.verdict)
    if verdict in ("trust", "allow"):
        patterns.require_one_owner(pattern)
    if verdict == "deny" and (wanted.scopes or wanted.groups):
        raise InputError("a deny holds for every user and scope; to limit a client, put the limits on an allow rule")
    expires_at = text.parse_expiry(wanted.expires, clock.now()) if wanted.expires.strip() else None
    if expires_at is not None and expires_at <= clock.now():
        raise InputError("the rule's expiry is in the past")
    return Rule(
        id=secret.new_id()[:10],
        pattern=pattern,
        verdict=verdict,
        resources=resource_keys(wanted.resources),
        scopes=sorted(scopes.check_name(name) for name in scopes.typed(wanted.scopes)),
        groups=users.check_groups(wanted.groups),
        note=text.clean(wanted.note, 500),
        expires_at=expires_at,
        approved=wanted.approved and patterns.is_exact(pattern),
        grants=_check_grants(wanted, pattern, verdict),
    )


def _check_grants(wanted: NewRule, pattern: str, verdict: str) -> list[str]:
    given = sorted({grant_types.parse(name, grant_types.DEVICE, grant_types.MACHINE) for name in wanted.grants})
    if given and verdict == "deny":
        raise InputError("a deny gives no grant type")
    is_document = patterns.is_exact(pattern) and pattern.startswith("https://")
    if grant_types.MACHINE in given and not (is_document and wanted.resources):
        raise InputError("a rule gives client_credentials only to one document client's exact id, for named resources")
    return given


def identity(rule: Rule) -> tuple[str, str, tuple[str, ...]]:
    """A new rule replaces one that has the same of these."""
    return rule.pattern, rule.verdict, tuple(rule.resources)


def store(db: Session, actor: str, rule: Rule, existing: Sequence[Rule]) -> None:
    """For use within `changing_policy`."""
    db.execute(delete(RuleRow).where(RuleRow.id.in_([one.id for one in existing if identity(one) == identity(rule)])))
    db.add(RuleRow(**asdict(rule)))
    # A registration that a rule names must not expire and come back under another id.
    db.execute(update(Client).where(Client.id == rule.pattern).values(expires_at=None))
    events.audit(db, actor, "rule.add", rule.pattern, **_facts(rule))


def discard(db: Session, actor: str, rule: Rule) -> None:
    """For use within `changing_policy`."""
    db.execute(delete(RuleRow).where(RuleRow.id == rule.id))
    events.audit(db, actor, "rule.remove", rule.pattern, **_facts(rule))


def _facts(rule: Rule) -> dict[str, Any]:
    return {name: value for name, value in asdict(rule).items() if value and name != "pattern"}


def add(db: Session, actor: str, wanted: NewRule) -> tuple[Rule, Effect]:
    rule = check(db, wanted)
    for url in wanted.resources:
        resources.named(db, url)
    with changing_policy(db, actor) as effect:
        book = rulebook.load(db)
        existing = book.rules.get(rule.pattern, ())
        # An approval outranks its pattern's other rules, so it must go for the new one to count.
        outranking = [one for one in existing if one.approved and rule.verdict != "deny" and _overlap(one, rule)]
        for approval in outranking:
            discard(db, actor, approval)
        store(db, actor, rule, existing)
    effect.notes = (
        _unknown_names(db, rule)
        + _notes(db, rule, book)
        + ["It replaces the client's approval from review."] * bool(outranking)
    )
    return rule, effect


def _overlap(one: Rule, other: Rule) -> bool:
    return not (one.resources and other.resources and set(one.resources).isdisjoint(other.resources))


def _unknown_names(db: Session, rule: Rule) -> list[str]:
    """They may be added later, but are more often slips."""
    groups = set(db.scalars(select(Group.name)))
    known = {name for defined in db.scalars(select(Resource.scopes)) for name in defined} | set(scopes.IDENTITY)
    notes = [
        f"There is no group {name}.{text.did_you_mean(name, groups)}" for name in rule.groups if name not in groups
    ]
    return notes + [
        f"No resource has the scope {name}.{text.did_you_mean(name, known)}"
        for name in rule.scopes
        if name not in known
    ]


def _notes(db: Session, rule: Rule, before: rulebook.Rulebook) -> list[str]:
    """Where a rule will not do what its author may think."""
    notes, host, options = [], patterns.host_of(rule.pattern), before.options
    stranger = before.decide(Subject("registered", "", ["http://127.0.0.1/"]), resources.lookup(db, None))
    is_open = options.registration == "open" and not options.refuse_loopback_only and stranger.verdict == "allow"
    if rule.verdict == "deny" and rule.pattern != patterns.LOOPBACK and is_open:
        notes.append(
            "While registration is open and the default is allow, a denied app can come back as a loopback client. "
            "To stop that: `authsrv policy add loopback --verdict review`, or `authsrv policy set registration off`."
        )
    if rule.pattern.startswith("*."):
        notes.append(f"It covers the subdomains of {host}, and not {host} itself.")
    if host in ("localhost", "127.0.0.1", "[::1]") and not rule.pattern.startswith("https://"):
        notes.append("It covers that one spelling; the pattern `loopback` covers every loopback redirect.")
    if host is None and rule.verdict == "trust" and not patterns.is_exact(rule.pattern):
        notes.append("Any program can use such a redirect, so this gives no more than allow.")
    if host is None and patterns.is_exact(rule.pattern) and db.get(Client, rule.pattern) is None:
        notes.append("No client has this id.")
    wider = (
        patterns.for_document(rule.pattern) if rule.pattern.startswith("https://") else patterns.for_host(host or "")
    )
    for other in (one for pattern in {rule.pattern, *wider} for one in before.rules.get(pattern, ())):
        stricter = policy.VERDICTS.index(other.verdict) > policy.VERDICTS.index(rule.verdict)
        if stricter and (other.verdict == "deny" or other.pattern == rule.pattern) and not other.resources:
            notes.append(f"The rule {other} wins over it. To remove that: `authsrv policy remove {other.id}`.")
    return notes


def named(db: Session, typed: str) -> Rule:
    """By its id, or by its pattern if only one rule has that."""
    book = rulebook.load(db)
    found = [rule for rule in book.all() if rule.id == typed.strip()]
    if (not found and not typed.strip().isalnum()) or typed.strip().lower() in book.rules:
        found = list(book.rules.get(patterns.parse(typed), ()))
    if len(found) > 1:
        raise InputError(f"several rules have that pattern; give one's id: {', '.join(f'{r.id} ({r})' for r in found)}")
    if not found:
        raise NotFoundError(f"there is no rule {typed.strip()!r}; `authsrv policy list` shows them")
    return found[0]


def remove(db: Session, actor: str, typed: str) -> Effect:
    with changing_policy(db, actor) as effect:
        discard(db, actor, named(db, typed))
    return effect


def store_options(db: Session, actor: str, **changes: Any) -> None:
    """For use within `changing_policy`."""
    if "second_factor_groups" in changes:
        changes["second_factor_groups"] = users.check_groups(changes["second_factor_groups"])
    rulebook.mark_changed(db, replace(rulebook.load(db).options, **changes))
    events.audit(db, actor, "policy.set", "policy", **changes)


def set_options(db: Session, actor: str, options: rulebook.Options) -> Effect:
    with changing_policy(db, actor) as effect:
        store_options(db, actor, **asdict(options))
    effect.notes += _option_notes(db)
    return effect


def _option_notes(db: Session) -> list[str]:
    options, notes = rulebook.load(db).options, []
    if options.default == "trust":
        notes.append("Every document client on the web is shown to users as trusted by you.")
    if options.registration == "token" and state.get(db, registration.INITIAL_TOKEN) is None:
        notes.append("Nobody can register until you make a token: `authsrv policy registration-token`.")
    return notes


def set_default(db: Session, actor: str, typed: str, resource_url: str | None = None) -> Effect:
    """For one resource, `inherit` returns to the server's default."""
    verdict = None if resource_url and typed.strip().lower() == "inherit" else policy.parse_verdict(typed)
    with changing_policy(db, actor) as effect:
        if resource_url:
            resource = resources.named(db, resource_url)
            resource.default_verdict = verdict
            events.audit(db, actor, "policy.set", resource.url, default=verdict)
        else:
            store_options(db, actor, default=verdict)
    effect.notes += _option_notes(db)
    return effect


def set_switch(db: Session, actor: str, typed_name: str, typed_value: str) -> Effect:
    name, value = typed_name.strip().lower().replace("_", "-"), typed_value.strip().lower()
    if name not in SWITCHES:
        raise InputError(f"{typed_name!r} is not one of {', '.join(SWITCHES)}.{text.did_you_mean(name, SWITCHES)}")
    if SWITCHES[name] and value not in SWITCHES[name]:
        raise InputError(f"{name} takes {' or '.join(SWITCHES[name])}")
    chosen = {"registration": value, "second-factor-groups": [value]}.get(name, value == "on")
    with changing_policy(db, actor) as effect:
        store_options(db, actor, **{name.replace("-", "_"): chosen})
    effect.notes += _option_notes(db)
    return effect


def new_registration_token(db: Session, actor: str) -> str:
    """The earlier one stops working."""
    token = secret.new("authsrv_init_")
    state.put(db, registration.INITIAL_TOKEN, secret.digest(token))
    events.audit(db, actor, "policy.registration_token", "policy")
    return token


def explain(db: Session, issuer: str, client_id: str, resource_url: str | None) -> tuple[Decision, Resource | None]:
    """Fetches nothing. With no resource named, it assumes the one that the authorization endpoint would."""
    client_id = client_id.strip()
    resource = resources.named(db, resource_url) if resource_url else resources.lookup(db, None)
    if lookup.is_document_id(client_id) and db.get(Client, client_id) is None:
        client_id = "https://" + client_id[8:] if client_id.lower().startswith("https://") else client_id
        try:
            lookup.check_document_id(db, issuer, client_id)
        except Refusal as refusal:
            raise InputError(refusal.description) from None
        subject = Subject("document", client_id)
    else:
        subject = rulebook.subject(lookup.named(db, client_id))
    return rulebook.load(db).decide(subject, resource), resource
