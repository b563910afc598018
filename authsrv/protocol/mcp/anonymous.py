"""Callers who have no token: how tool rules apply to them, and what guards and authsrv say about their sessions."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated

import msgspec
from msgspec.structs import replace

from authsrv.protocol.mcp.comparisons import PLACEHOLDER
from authsrv.protocol.mcp.judge import Judge
from authsrv.protocol.mcp.targets import Target
from authsrv.protocol.mcp.tool_rules import Asker, Decision, Rulebook, ToolRule

SUBJECT = "anonymous"
"""All anonymous callers together, in the call log and wherever users have shares. No token has this subject."""
ASKER = Asker(groups=frozenset(), client_id="")
SIGN_IN_QUERY = "sign-in"
"""With this in the query of a resource's URL, no tool is public, so a client is asked to sign in as it connects."""
SESSION_LIFETIME = 86400
"""Of a session that began without a token. Whose it has become must be remembered for this long."""


class SessionClaim(msgspec.Struct):
    """What a guard sends to /calls/session-claims, when a token is first used in a session that began without one."""

    session: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]
    """It goes on the revocation list. No token, grant or key has an id of this length."""
    owner: Annotated[str, msgspec.Meta(max_length=100)]
    """A digest of the user and their client."""


def scope_ids(names: Iterable[str]) -> list[str]:
    """How the revocation feed speaks of scopes. It is public, and so does not list their names."""
    return [hashlib.sha256(name.encode()).hexdigest()[:16] for name in names]


def sign_in_url(resource: str) -> str:
    return f"{resource}{'&' if '?' in resource else '?'}{SIGN_IN_QUERY}"


class AnonymousJudge(Judge):
    """Every rule that restricts applies, whoever it names. Otherwise a user would drop their token to escape it."""

    def __init__(self, rulebook: Rulebook) -> None:
        super().__init__(_derived(rulebook, _for_anonymous_calls))
        self._for_every_user = Judge(_derived(rulebook, _for_every_user))
        self._for_some_user = Judge(_derived(rulebook, _for_some_user))

    def decide(self, target: Target, asker: Asker, has_accepted: bool = False, arguments: object = None) -> Decision:
        """A refusal has the cause `sign-in`, unless every signed-in user would be refused too."""
        decision = super().decide(target, asker, has_accepted, arguments)
        if decision.verdict == "allow":
            return decision
        at_best = self._for_some_user.decide(target, asker, has_accepted, arguments)
        return Decision(False, "sign-in", decision.rule) if at_best.allowed else at_best

    def decide_at_best(self, target: Target, asker: Asker, has_accepted: bool = False) -> Decision:
        """For a list, which shows what every signed-in user may see."""
        return self._for_every_user.decide_at_best(target, asker, has_accepted)

    def may_ever_call(self, target: Target, has_accepted: bool) -> bool:
        """Whether some arguments would get an anonymous call through."""
        return super().decide_at_best(target, ASKER, has_accepted).allowed


def _derived(rulebook: Rulebook, derive: Callable[[ToolRule], Iterator[ToolRule]]) -> Rulebook:
    return replace(rulebook, rules=tuple(derived for rule in rulebook.rules for derived in derive(rule)))


def _for_everyone(rule: ToolRule) -> ToolRule:
    return replace(rule, users=(), user_names=(), groups=(), except_groups=(), clients=())


def _for_anonymous_calls(rule: ToolRule) -> Iterator[ToolRule]:
    if rule.verdict == "ask":  # There is nobody to ask.
        yield replace(_for_everyone(rule), verdict="deny")
    elif rule.verdict != "allow" or not rule.names_callers:
        yield _for_everyone(rule)
    elif rule.has_limit or rule.record:
        yield replace(_for_everyone(rule), verdict=None)


def _for_every_user(rule: ToolRule) -> Iterator[ToolRule]:
    """What is denied to anyone is denied, and only a rule for everyone lets in."""
    if not rule.names_callers or rule.verdict not in (None, "allow", "ask"):
        yield _for_everyone(rule)


def _for_some_user(rule: ToolRule) -> Iterator[ToolRule]:
    """What is allowed to anyone is allowed, and only a rule that is the same for everyone denies."""
    has_placeholder = any(PLACEHOLDER.search(condition) for condition in (*rule.when, *rule.unless))
    if not rule.names_callers and not has_placeholder:
        yield rule
    elif rule.verdict in ("allow", "ask"):
        yield ToolRule(rule.id, rule.pattern, "allow")
