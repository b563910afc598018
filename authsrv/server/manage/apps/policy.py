"""Trust policy: rules, the default verdict and the switches."""

from collections.abc import Sequence
from dataclasses import asdict, field, replace
from typing import Annotated, Any

from pydantic import Field
from pydantic.dataclasses import dataclass
from sqlalchemy import delete, or_, select, update
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol import secret, text
from authsrv.protocol.errors import InputError, NotFoundError
from authsrv.protocol.oauth import grant_types, patterns, policy, scopes
from authsrv.protocol.oauth.policy import Rule, Subject, Verdict
from authsrv.server import resources
from authsrv.server.accounts import users
from authsrv.server.clients import lookup, registration, rulebook
from authsrv.server.core.db import state
from authsrv.server.core.db.models import Client, Resource, RuleRow
from authsrv.server.core.protections import PROTECTS, Protects
from authsrv.server.core.records import differences
from authsrv.server.core.records.differences import Difference
from authsrv.server.manage.base import inputs, listing
from authsrv.server.manage.base.effects import Outcome
from authsrv.server.manage.base.inputs import GROUPS, RARE, RESOURCES, SCOPES, STRICT, Flag, Nothing, ask, target
from authsrv.server.manage.base.kind import Kind, Section
from authsrv.server.manage.base.listing import Listing, Moment, Page, Search, View
from authsrv.server.manage.base.operation import Operation
from authsrv.server.manage.people import groups

SWITCHES = {
    "registration": ("open", "token", "off"),
    "same-origin-redirects": ("on", "off"),
    "refuse-loopback-only": ("on", "off"),
    "review-changes": ("on", "off"),
    "pushed-requests": ("on", "off"),
    "second-factor-admins": ("on", "off"),
    "second-factor-groups": (),
}
_LIMITS_WHO_GETS_IN = Protects(when=lambda db, stored: stored.verdict != "deny")


@dataclass(frozen=True, config=STRICT)
class NewRule:
    pattern: Annotated[str, ask("Pattern", "A client id, URL/*, a host, *.domain, loopback or scheme:NAME.")]
    verdict: Annotated[
        str, Field(title="Verdict", examples=list(policy.VERDICTS)), Flag(help="trust, allow, review or deny.")
    ]
    resources: Annotated[
        Sequence[str], ask("Only for these resources"), Flag("--resource"), RESOURCES, _LIMITS_WHO_GETS_IN
    ] = ()
    scopes: Annotated[Sequence[str], ask("At most these scopes"), Flag("--scope"), SCOPES, PROTECTS] = ()
    groups: Annotated[Sequence[str], ask("Only for users in these groups"), Flag("--group"), GROUPS, PROTECTS] = ()
    note: Annotated[str, ask("Note")] = ""
    expires: Annotated[
        str, ask("Expires", "A duration such as 30d, or a date. Empty for never."), _LIMITS_WHO_GETS_IN
    ] = ""
    approved: Annotated[bool, target("Made by approving a review"), Flag(omitted=True)] = False
    grants: Annotated[
        Sequence[str], ask("Also give these grant types", "device_code, or client_credentials."), Flag("--grant"), RARE
    ] = ()


@dataclass(frozen=True, config=STRICT)
class ByRule:
    id: Annotated[str, target("Id"), Flag(help="Its id or its pattern.", metavar="RULE")]


@dataclass(frozen=True, config=STRICT)
class RuleChange(NewRule):
    id: Annotated[str, target("Id"), Flag(help="Its id or its pattern.", metavar="RULE")] = field(kw_only=True)


@dataclass(frozen=True, config=STRICT)
class NewDefault:
    verdict: Annotated[str, ask("trust, allow, review or deny; for a resource, also inherit")]
    resource: Annotated[str, ask("For this resource only")] = ""


@dataclass(frozen=True, config=STRICT)
class Switch:
    switch: Annotated[str, ask("Its name")]
    value: Annotated[str, ask("Its new value")]


class RuleView(View):
    id: str
    pattern: str
    verdict: Verdict
    resources: list[str]
    scopes: list[str]
    groups: list[str]
    note: str
    expires_at: Moment | None
    approved: bool
    grants: list[str]


def _search(db: Session, search: Search) -> Page[RuleView]:
    query = select(RuleRow)
    if search.words:
        in_the_rule = listing.containing(search, RuleRow.id, RuleRow.pattern, RuleRow.verdict, RuleRow.note)
        query = query.where(or_(*in_the_rule, RuleRow.pattern.in_(lookup.with_name_like(search.words))))
    return listing.page(db, RuleView, query, search, RuleRow.pattern, RuleRow.id)


KIND = Kind(
    "rules",
    "Which clients get in.",
    Listing(RuleView, _search, "No rules yet. Add one with `authsrv policy add`."),
    key="id",
)


def check(wanted: NewRule) -> Rule:
    pattern = patterns.parse(wanted.pattern)
    verdict = policy.parse_verdict(wanted.verdict)
    if verdict in ("trust", "allow"):
        patterns.require_one_owner(pattern)
    if verdict == "deny" and (wanted.scopes or wanted.groups):
        raise InputError("a deny holds for every user and scope; to limit a client, put the limits on an allow rule")
    return Rule(
        id=secret.new_id()[:10],
        pattern=pattern,
        verdict=verdict,
        resources=inputs.resource_keys(wanted.resources),
        scopes=sorted(scopes.check_name(name) for name in scopes.split_typed(wanted.scopes)),
        groups=users.check_groups(wanted.groups),
        note=text.clean(wanted.note, 500),
        expires_at=inputs.parse_future_expiry(wanted.expires, "rule"),
        approved=wanted.approved and patterns.is_exact(pattern),
        grants=_check_grants(wanted, pattern, verdict),
    )


def _check_grants(wanted: NewRule, pattern: str, verdict: str) -> list[str]:
    given = sorted(
        {grant_types.parse(name, grant_types.DEVICE, grant_types.CLIENT_CREDENTIALS) for name in wanted.grants}
    )
    if given and verdict == "deny":
        raise InputError("a deny gives no grant type")
    is_document = patterns.is_exact(pattern) and pattern.startswith("https://")
    if grant_types.CLIENT_CREDENTIALS in given and not (is_document and wanted.resources):
        raise InputError("a rule gives client_credentials only to one document client's exact id, for named resources")
    return given


def _identity(rule: Rule) -> tuple[str, str, tuple[str, ...]]:
    """A new rule replaces a stored one that has the same of these."""
    return rule.pattern, rule.verdict, tuple(rule.resources)


def _twin(book: rulebook.PolicyRules, rule: Rule) -> Rule | None:
    return next((stored for stored in book.rules.get(rule.pattern, ()) if _identity(stored) == _identity(rule)), None)


def _label(db: Session, rule: Rule) -> str:
    """The rule in words. If its pattern is a bare id, the client's name is added."""
    client = db.get(Client, rule.pattern) if rule.pattern.isalnum() else None
    return f"{rule} ({lookup.label(client)})" if client else str(rule)


def _difference(db: Session, rule: Rule, before: Rule | None, after: Rule | None) -> Difference:
    return differences.between("rule", _label(db, rule), before and _as_input(before), after and _as_input(after))


def store(op: Operation, rule: Rule) -> None:
    _replace(op, "rule.add", _twin(op.change.watch_rules(), rule), rule)


def _replace(op: Operation, action: str, stored: Rule | None, rule: Rule) -> None:
    _note_unknown_names(op, rule)
    if stored:
        op.db.execute(delete(RuleRow).where(RuleRow.id == stored.id))
    op.db.add(RuleRow(**asdict(rule)))
    # A registration that a rule names must not expire and come back under another id.
    op.db.execute(update(Client).where(Client.id == rule.pattern).values(expires_at=None))
    op.changed(action, rule.pattern, _difference(op.db, rule, stored, rule), **_audited_fields(rule))


def discard(op: Operation, rule: Rule) -> None:
    op.change.watch_rules()
    op.db.execute(delete(RuleRow).where(RuleRow.id == rule.id))
    op.changed("rule.remove", rule.pattern, _difference(op.db, rule, rule, None), **_audited_fields(rule))


def _audited_fields(rule: Rule) -> dict[str, Any]:
    return {name: value for name, value in asdict(rule).items() if value and name != "pattern"}


@KIND.action("add", "Add a rule")
def add(op: Operation, given: NewRule) -> Outcome:
    """Add a rule. It replaces one with the same pattern, verdict and resources."""
    rule = check(given)
    for url in given.resources:
        resources.require_typed(op.db, url)
    before = op.change.watch_rules()
    op.notes += _notes_on_surprises(op.db, rule, before)
    if _twin(before, rule):
        op.notes.append(f"There is a rule {rule} for the same resources already. This one replaces it, limits and all.")
    _discard_approvals(op, rule)
    store(op, rule)
    return Outcome(f"Adding the rule {_label(op.db, rule)}", id=rule.id, record=RuleView.record(rule))


def _discard_approvals(op: Operation, rule: Rule) -> None:
    """An approval outranks its pattern's other rules, so it must go for this one to count. A deny always counts."""
    others = [stored for stored in op.change.watch_rules().rules.get(rule.pattern, ()) if stored.id != rule.id]
    approvals = [stored for stored in others if stored.approved and _overlap(stored, rule)]
    if approvals and rule.verdict != "deny":
        for approval in approvals:
            discard(op, approval)
        op.notes.append("It replaces the client's approval from review.")


def _current(db: Session, typed: str) -> RuleChange:
    rule = _require(rulebook.load(db), typed)
    return RuleChange(**vars(_as_input(rule)), id=rule.id)


@KIND.action("change", "Change the rule", command="edit", current=_current, arguments=("id",))
def _change(op: Operation, given: RuleChange) -> Outcome:
    before = op.change.watch_rules()
    stored = _require(before, given.id)
    rule = replace(check(given), id=stored.id)
    for key in set(rule.resources) - set(stored.resources):
        resources.require_typed(op.db, key)
    # An approval outranks other rules. That was given to one client, and to let it in.
    if rule.pattern != stored.pattern or rule.verdict not in ("trust", "allow"):
        rule = replace(rule, approved=False)
    twin = _twin(before, rule)
    if twin and twin.id != stored.id:
        raise InputError(f"there is a rule {rule} for the same resources already; change or remove that one")
    others = policy.index(other for other in before.all() if other.id != stored.id)
    op.notes += _notes_on_surprises(op.db, rule, rulebook.PolicyRules(before.options, others))
    if _as_input(replace(rule, note=stored.note)) != _as_input(stored):
        _discard_approvals(op, rule)
    _replace(op, "rule.change", stored, rule)
    return Outcome(f"Changing the rule {_label(op.db, stored)}", id=rule.id, record=RuleView.record(rule))


def _overlap(first: Rule, second: Rule) -> bool:
    """Whether they apply to some resource in common. A rule that names none applies to all."""
    return not first.resources or not second.resources or not set(first.resources).isdisjoint(second.resources)


def _note_unknown_names(op: Operation, rule: Rule) -> None:
    if rule.groups:
        groups.note_unknown(op, rule.groups)
    if not rule.scopes:
        return
    known = {name for defined in op.db.scalars(select(Resource.scopes)) for name in defined} | set(scopes.IDENTITY)
    for name in rule.scopes:
        if name not in known:
            op.notes.append(f"No resource has the scope {name}.{text.did_you_mean(name, known)}")


def _notes_on_surprises(db: Session, rule: Rule, before: rulebook.PolicyRules) -> list[str]:
    """Say where a rule will not do what its author may think."""
    notes = []
    host = patterns.host_of(rule.pattern)
    options = before.options
    stranger = before.decide(Subject("registered", "", ("http://127.0.0.1/",)), resources.lookup(db, None))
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
    names_unseen_document = host and patterns.is_exact(rule.pattern) and db.get(Client, rule.pattern) is None
    if names_unseen_document and rule.verdict in ("deny", "review"):
        notes.append(f"It covers only a client with exactly this id. The pattern `{host}` covers all of that host's.")
    wider = (
        patterns.for_document(rule.pattern) if rule.pattern.startswith("https://") else patterns.for_host(host or "")
    )
    for other in (stored for pattern in {rule.pattern, *wider} for stored in before.rules.get(pattern, ())):
        stricter = policy.VERDICTS.index(other.verdict) > policy.VERDICTS.index(rule.verdict)
        if stricter and (other.verdict == "deny" or other.pattern == rule.pattern) and not other.resources:
            notes.append(f"The rule {other} wins over it. To remove that: `authsrv policy remove {other.id}`.")
    return notes


def _require(book: rulebook.PolicyRules, typed: str) -> Rule:
    """Find a rule by its id, or by its pattern if only one rule has that."""
    found = [rule for rule in book.all() if rule.id == typed.strip()]
    if (not found and not typed.strip().isalnum()) or typed.strip().lower() in book.rules:
        found = list(book.rules.get(patterns.parse(typed), ()))
    if len(found) > 1:
        raise InputError(f"several rules have that pattern; give one's id: {', '.join(f'{r.id} ({r})' for r in found)}")
    if not found:
        raise NotFoundError(f"there is no rule {typed.strip()!r}; `authsrv policy list` shows them")
    return found[0]


@KIND.action_on(ByRule, "remove", "Remove the rule", "Removing the rule {}")
def remove(op: Operation, typed: str) -> str:
    rule = _require(op.change.watch_rules(), typed)
    discard(op, rule)
    return _label(op.db, rule)


def store_options(op: Operation, **changes: Any) -> None:
    if "second_factor_groups" in changes:
        changes["second_factor_groups"] = users.check_groups(changes["second_factor_groups"])
    before = op.change.watch_rules().options
    options = replace(before, **changes)
    rulebook.mark_changed(op.db, options)
    op.changed("policy.set", "policy", differences.between("policy", "", before, options), **changes)
    groups.note_unknown(op, set(options.second_factor_groups) - set(before.second_factor_groups))
    if options.default == "trust":
        op.notes.append("Every document client on the web is shown to users as trusted by you.")
    if options.registration == "token" and state.get(op.db, registration.INITIAL_TOKEN) is None:
        op.notes.append("Nobody can register until you make a token: `authsrv policy registration-token`.")


@KIND.action(
    "change",
    "Change the default and switches",
    path="policy/change",
    command="change",
    current=lambda db, _: rulebook.load(db).options,
    arguments=(),
)
def _change_options(op: Operation, given: rulebook.PolicyOptions) -> Outcome:
    store_options(op, **asdict(given))
    return Outcome("Changing the policy")


@KIND.action("default", "Set the verdict for clients that no rule matches", command_line_only=True)
def _set_default(op: Operation, given: NewDefault) -> Outcome:
    if given.resource:
        inherits = given.verdict.strip().lower() == "inherit"
        verdict = None if inherits else policy.parse_verdict(given.verdict)
        resource = resources.require_typed(op.db, given.resource)
        before = {"default_verdict": resource.default_verdict}
        resource.default_verdict = verdict
        changed = differences.between("resource", resource.url, before, {"default_verdict": verdict})
        op.changed("policy.set", resource.url, changed, default=verdict)
    else:
        store_options(op, default=policy.parse_verdict(given.verdict))
    return Outcome(f"Making {given.verdict} the default")


@KIND.action("set", "Set a switch", arguments=("switch", "value"), command_line_only=True)
def _set_switch(op: Operation, given: Switch) -> Outcome:
    """Set a switch.

    registration takes open, token or off, and second-factor-groups a list with commas. These take on or off:
    same-origin-redirects, refuse-loopback-only, review-changes, pushed-requests, second-factor-admins.
    """
    name = given.switch.strip().lower().replace("_", "-")
    value = given.value.strip().lower()
    if name not in SWITCHES:
        raise InputError(f"{given.switch!r} is not one of {', '.join(SWITCHES)}.{text.did_you_mean(name, SWITCHES)}")
    if SWITCHES[name] and value not in SWITCHES[name]:
        raise InputError(f"{name} takes {' or '.join(SWITCHES[name])}")
    if name == "registration":
        store_options(op, registration=value)
    elif name == "second-factor-groups":
        store_options(op, second_factor_groups=[value])
    else:
        store_options(op, **{name.replace("-", "_"): value == "on"})
    return Outcome(f"Setting {given.switch} to {given.value}")


@KIND.action("registration-token", "Make a registration token", path="policy/registration-token")
def _new_registration_token(op: Operation, given: Nothing) -> Outcome:
    """Make the initial access token that `policy set registration token` demands. It replaces the last one."""
    op.secrets["token"] = secret.new("authsrv_init_")
    state.put(op.db, registration.INITIAL_TOKEN, secret.digest(op.secrets["token"]))
    op.changed("policy.registration_token", "policy", differences.of_secret("policy", "", "registration_token"))
    advice = "It is shown once. Clients send it to /register as a bearer token."
    return Outcome("Making a token stops any earlier one, and", advice=advice)


def _as_input(rule: Rule) -> NewRule:
    return NewRule(
        pattern=rule.pattern,
        verdict=rule.verdict,
        resources=rule.resources,
        scopes=rule.scopes,
        groups=rule.groups,
        note=rule.note,
        expires=listing.format_time(rule.expires_at) if rule.expires_at else "",
        approved=rule.approved,
        grants=[grant_types.SHORT[name] for name in rule.grants],
    )


def _put(op: Operation, wanted: NewRule, stored: Rule | None) -> Rule | None:
    """A file may well hold a rule that has since expired, so that is no error."""
    if wanted.expires.strip() and text.parse_expiry(wanted.expires, clock.now()) <= clock.now():
        op.notes.append(f"The rule for {text.clean(wanted.pattern)} has expired, and is left out.")
        if stored:
            discard(op, stored)
        return None
    rule = check(wanted)
    if stored is None or _as_input(stored) != _as_input(rule):
        store(op, rule)
    return rule


def _warn_if_kept(kept: Rule, listed: Sequence[Rule]) -> str | None:
    if any(rule.pattern == kept.pattern for rule in listed):
        return f"The rule {kept} stays beside the file's, and the stricter wins."
    return None


KIND.section = Section(
    table="rule",
    input=NewRule,
    stored=lambda db: {_identity(rule): rule for rule in sorted(rulebook.load(db).all(), key=_identity)},
    key=lambda db, wanted, unmatched: _identity(check(replace(wanted, expires=""))),
    as_input=_as_input,
    label=str,
    put=_put,
    remove=discard,
    warn_if_kept=_warn_if_kept,
    protects=lambda db, rule: rule.verdict in ("deny", "review") or bool(rule.groups or rule.scopes),
    family=lambda key: key[:2],
)
