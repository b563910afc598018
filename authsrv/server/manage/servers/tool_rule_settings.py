"""What an operator can say in a tool rule, and checking it."""

import re
from collections.abc import Sequence
from dataclasses import field
from typing import Annotated

from pydantic import BeforeValidator, Field
from pydantic.dataclasses import dataclass
from sqlalchemy.orm import Session

from authsrv.protocol import text
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import arguments, conditions, recorded, tool_rules
from authsrv.protocol.mcp.tool_rules import ToolRule
from authsrv.server.accounts import users
from authsrv.server.core.protections import PROTECTS, Protects
from authsrv.server.manage.base import inputs
from authsrv.server.manage.base.inputs import GROUPS, RARE, STRICT, Duration, Flag, Form, ask
from authsrv.server.tools import rulebooks

MAX_CLIENTS = 50
MAX_USERS = 50
_MAX_CLIENT_ID = 600
CONDITIONS = Form(picks="conditions")
ARGUMENTS = Form(picks="arguments", rare=True)
_LIMITS_WHO_MAY_CALL = Protects(when=lambda db, stored: stored.verdict in ("allow", "ask"))


def _number_or_none(given: object) -> object:
    if isinstance(given, bool):
        raise InputError("write a number of calls")
    return None if isinstance(given, str) and not given.strip() else given


@dataclass(frozen=True, config=STRICT)
class NewToolRule:
    url: Annotated[
        str,
        ask("MCP server"),
        Flag(help="Its URL or short name, or all.", metavar="RESOURCE"),
        Form(picks="resources or all"),
    ]
    pattern: Annotated[
        str,
        ask(
            "Tools",
            "A name, a glob such as delete_*, class:read, class:write (all but those) or class:destructive. "
            "Or resource:URI, prompt:NAME or method:NAME.",
        ),
    ]
    verdict: Annotated[
        str | None,
        Field(
            title="Verdict",
            description="Empty for a rule that only limits or records calls.",
            examples=list(tool_rules.VERDICTS),
        ),
        Flag(help="allow, ask or deny. Leave it out of a rule that only limits or records calls."),
        Protects(when=lambda db, stored: stored.verdict != "allow"),
    ] = None
    when: Annotated[
        Sequence[str],
        ask("Only when", "All of these must be true. Such as: amount > 500"),
        Flag(metavar="CONDITION", never_empty=True),
        CONDITIONS,
        _LIMITS_WHO_MAY_CALL,
    ] = field(default=(), kw_only=True)
    unless: Annotated[
        Sequence[str],
        ask("Unless", "None of these may be true. Such as: path under /projects/public"),
        Flag(metavar="CONDITION", never_empty=True),
        CONDITIONS,
        _LIMITS_WHO_MAY_CALL,
    ] = field(default=(), kw_only=True)
    groups: Annotated[
        Sequence[str],
        ask("Only for users in these groups"),
        Flag("--group", never_empty=True),
        GROUPS,
        _LIMITS_WHO_MAY_CALL,
    ] = ()
    users: Annotated[
        Sequence[str],
        ask("Only for these users", "By their names."),
        Flag("--user", never_empty=True),
        _LIMITS_WHO_MAY_CALL,
    ] = field(default=(), kw_only=True)
    except_groups: Annotated[
        Sequence[str],
        ask("Not for users in these groups"),
        Flag("--except-group", never_empty=True),
        GROUPS,
        _LIMITS_WHO_MAY_CALL,
    ] = ()
    clients: Annotated[
        Sequence[str],
        ask("Only for these clients", "By their exact ids."),
        Flag("--client", never_empty=True),
        RARE,
        _LIMITS_WHO_MAY_CALL,
    ] = ()
    per_minute: Annotated[
        int | None,
        ask("Calls a minute, for each user"),
        BeforeValidator(_number_or_none),
        Flag(metavar="N"),
        PROTECTS,
    ] = None
    per_day: Annotated[
        int | None,
        ask("Calls a day, for each user", "A day begins at 00:00 UTC."),
        BeforeValidator(_number_or_none),
        Flag(metavar="N"),
        PROTECTS,
    ] = field(default=None, kw_only=True)
    approver_groups: Annotated[
        Sequence[str],
        ask("Approvers", "For ask: a member of one of these groups decides, and never the caller."),
        Flag("--approver-group", never_empty=True),
        GROUPS,
        PROTECTS,
    ] = ()
    passkey: Annotated[bool, ask("A yes needs a passkey", "For ask."), PROTECTS] = False
    remember: Annotated[
        Duration,
        ask("A yes may last", "For ask: the approver may also allow calls that are alike, for this long. Such as 1h."),
        Flag(metavar="DURATION"),
        RARE,
    ] = field(default="", kw_only=True)
    vary: Annotated[
        Sequence[str],
        ask("Arguments that may differ in those calls"),
        Flag(metavar="ARGUMENT", never_empty=True),
        ARGUMENTS,
    ] = field(default=(), kw_only=True)
    record: Annotated[
        Sequence[str],
        ask("Arguments to keep in the call log", "Admins can read them there, and users are told so."),
        Flag(metavar="ARGUMENT", never_empty=True),
        ARGUMENTS,
        PROTECTS,
    ] = field(default=(), kw_only=True)


def check(db: Session, wanted: NewToolRule) -> ToolRule:
    """The rule, with an empty id. Two rules that say the same are then equal."""
    verdict = inputs.require_choice("a verdict", wanted.verdict, tool_rules.VERDICTS) if wanted.verdict else None
    _check_limits(wanted, verdict)
    if verdict != "ask" and (wanted.approver_groups or wanted.passkey):
        raise InputError("approver groups and a passkey are only for a rule with the verdict ask")
    only = _check_groups(wanted.groups)
    excepted = _check_groups(wanted.except_groups)
    if both := sorted(set(only) & set(excepted)):
        raise InputError(f"the rule cannot be both for the group {both[0]} and not for it")
    named_users = _check_users(db, wanted.users)
    rule = ToolRule(
        id="",
        pattern=tool_rules.parse_pattern(wanted.pattern),
        verdict=verdict,
        groups=only,
        except_groups=excepted,
        clients=_check_clients(wanted.clients),
        per_minute=wanted.per_minute,
        approver_groups=_check_groups(wanted.approver_groups),
        passkey=wanted.passkey,
        users=tuple(sorted(named_users)),
        user_names=tuple(sorted(named_users.values())),
        when=conditions.parse_all(wanted.when),
        unless=conditions.parse_all(wanted.unless),
        record=_check_arguments(wanted.record),
        remember=_check_remember(wanted, verdict),
        vary=_check_arguments(wanted.vary),
        per_day=wanted.per_day,
    )
    if not rule.is_for_tools and rule.names_arguments:
        raise InputError("only a tool has arguments that a rule can name")
    if both := sorted(set(rule.when) & set(rule.unless)):
        raise InputError(f"the rule cannot apply both when and unless {both[0]}")
    return rule


def _check_limits(wanted: NewToolRule, verdict: str | None) -> None:
    limits = {"minute": (wanted.per_minute, tool_rules.MAX_PER_MINUTE), "day": (wanted.per_day, tool_rules.MAX_PER_DAY)}
    given = {period: limit for period, limit in limits.items() if limit[0] is not None}
    if verdict is None and not given and not wanted.record:
        raise InputError(
            "a tool rule needs a verdict (--verdict), a limit (--per-minute or --per-day), or an argument to --record"
        )
    for period, (number, most) in given.items():
        if not 1 <= (number or 0) <= most:
            raise InputError(f"a limit is 1 to {most:,} calls a {period}; for none at all, use deny")
    if verdict == "deny" and given:
        raise InputError("a rule that denies allows no call to count; for a limit alone, give no verdict")


def _check_arguments(typed: Sequence[str]) -> tuple[str, ...]:
    paths = {path for one in typed for path in arguments.parse_paths(one.replace(",", "|"))}
    if len(paths) > recorded.MAX_PER_RULE:
        raise InputError(f"a rule may record at most {recorded.MAX_PER_RULE} arguments, and let as many vary")
    return tuple(sorted(paths))


def _check_remember(wanted: NewToolRule, verdict: str | None) -> int:
    if not wanted.remember.strip():
        if wanted.vary:
            raise InputError("arguments can vary only under a yes that is remembered; add --remember")
        return 0
    seconds = text.parse_duration(wanted.remember)
    if verdict != "ask":
        raise InputError("only a rule with the verdict ask has a yes to remember")
    if wanted.passkey:
        raise InputError("a yes by passkey is for one call, and is never remembered; leave out one of the two")
    if not 60 <= seconds <= tool_rules.MAX_REMEMBER:
        raise InputError(f"a yes can be remembered for 1 minute to {text.describe_duration(tool_rules.MAX_REMEMBER)}")
    return seconds


def as_duration(seconds: object) -> object:
    """Such as 90m, which reads back as the same number. Empty for 0."""
    if not isinstance(seconds, int):
        return seconds
    return text.format_duration(seconds) if seconds else ""


def _check_users(db: Session, typed: Sequence[str]) -> dict[str, str]:
    """Each user's name by their id. A rule holds the id, so that a new name frees nobody from it."""
    if len(typed) > MAX_USERS:
        raise InputError(f"a tool rule may name at most {MAX_USERS} users; put them in a group")
    # A removed user is shown and exported by their id. It stays in the rule, which would otherwise be for everyone.
    is_id = re.compile("[0-9a-f]{24}").fullmatch
    user_ids = [name if is_id(name) and not users.find(db, name) else users.require(db, name).id for name in typed]
    return rulebooks.user_names(db, user_ids)


def _check_groups(typed: Sequence[str]) -> tuple[str, ...]:
    names = users.check_groups(typed)
    if typed and not names:  # With no group, the rule would be for everyone.
        raise InputError("a group's name is empty; give one, or leave it out")
    return tuple(names)


def _check_clients(typed: Sequence[str]) -> tuple[str, ...]:
    client_ids = sorted({client_id.strip() for client_id in typed})
    if len(client_ids) > MAX_CLIENTS:
        raise InputError(f"a tool rule may name at most {MAX_CLIENTS} clients")
    for client_id in client_ids:
        is_one_word = len(client_id.split()) == 1 and client_id.isprintable()
        if not is_one_word or "*" in client_id or len(client_id) > _MAX_CLIENT_ID:
            raise InputError(f"{text.clean(client_id, 80)!r} is not a client's exact id; see `authsrv client list`")
    return tuple(client_ids)
