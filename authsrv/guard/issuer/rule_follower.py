"""Keeping the resource's tool rules current, and telling authsrv about the tools that pass through the guard.

Each poll of the revocation list says which version of the rulebook is current. A new one is fetched as part of that
poll, so rules are as fresh as revocations, and no call waits for a lookup.
"""

import asyncio
import math
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from authsrv import clock
from authsrv.guard.issuer.client import TIMEOUT, Issuer, UnreachableError
from authsrv.guard.issuer.minute_counts import MinuteCounts
from authsrv.guard.issuer.seen_tools import SeenTools
from authsrv.guard.issuer.sent_tools import SentTools
from authsrv.guard.issuer.uploads import UploadLoop
from authsrv.guard.log import log
from authsrv.protocol.mcp import tools
from authsrv.protocol.mcp.anonymous import AnonymousJudge
from authsrv.protocol.mcp.judge import Judge
from authsrv.protocol.mcp.targets import Target
from authsrv.protocol.mcp.tool_rules import FEATURES, Asker, Rulebook
from authsrv.protocol.mcp.tools import Viewer

RETRY_AFTER = 5
CONFIRM_EVERY = 300
_CALLS_GET_503 = "Calls get 503, because the guard cannot get the tool rules."
VERIFIER_STOPPED = (
    "This server has tool rules, which its Verifier cannot enforce. "
    "Its operator must use Guard or `authsrv proxy` instead, or remove the rules."
)
_GIVE_THE_SECRET = (
    "Give the guard the resource's secret as secret=, or the proxy as AUTHSRV_RESOURCE_SECRET or secret_env. "
    "`authsrv resource rotate-secret URL` makes a new one."
)


class RulesUnavailableError(Exception):
    """Tool rules apply to this caller, and the guard does not have the current ones. The message names the mend."""


class RuleFollower:
    def __init__(
        self,
        issuer: Issuer,
        listeners: Sequence[Callable[[Judge, Judge], None]],
        public_tools: Callable[[], frozenset[str]],
        *,
        enforces: bool,
    ) -> None:
        """`enforces` is False for a Verifier, which never sees a call. It then only follows whether there are rules."""
        self.reporting = UploadLoop("list of tools", self._has_news, self._report)
        self.accepts_reports = False
        """Whether authsrv takes reports of tools and calls from this guard. That needs the secret."""
        self.reviews_changes = False
        self.sent = SentTools()
        self.minute_counts = MinuteCounts(issuer)
        self._issuer = issuer
        self._listeners = listeners
        self._public_tools = public_tools
        self._enforces = enforces
        self.has_rules: bool | None = None
        """None until authsrv has said."""
        self._problem: str | None = "The guard has not reached authsrv yet. Check issuer= and connect_to=."
        self._logged_problem: str | None = None
        self._retry_at = -math.inf
        self._fetched: Rulebook | None = None
        self._has_fallback = False
        """What was last fetched had rules, and the secret has not been refused since."""
        self._seen = SeenTools(self.sent)
        self._judge = Judge(Rulebook())
        self._anonymous_judge: AnonymousJudge | None = None
        self._confirmed_version: str | None = None
        self._reported_public_tools: frozenset[str] = frozenset()
        self._confirmed_at = -math.inf
        self._is_retired = False

    def retire(self) -> None:
        """Report nothing more."""
        self._is_retired = True
        self.minute_counts.discard()

    def restricts(self, asker: Asker) -> bool:
        """True also while it is not known whether the resource has rules."""
        return self.has_rules is not False or asker.read_only

    def judge(self) -> Judge:
        """Raises RulesUnavailableError. While authsrv is down, the last rules count as current."""
        if self._problem is None:
            return self._judge
        self._log_once(self._problem, _CALLS_GET_503)
        raise RulesUnavailableError(self._problem)

    def anonymous_judge(self) -> AnonymousJudge:
        """As `judge`. It is made when it is first needed."""
        rulebook = self.judge().rulebook
        self._anonymous_judge = self._anonymous_judge or AnonymousJudge(rulebook)
        return self._anonymous_judge

    def _log_once(self, problem: str, consequence: str) -> None:
        if problem != self._logged_problem:
            self._logged_problem = problem
            log.error("%s %s", consequence, problem)

    async def follow(self, version: str, has_rules: bool, asked_at: float) -> None:
        """Take what a poll that began at `asked_at` has said."""
        self.accepts_reports = self._enforces and self._issuer.secret is not None
        if self.accepts_reports:
            await self._update(version, has_rules, asked_at)
        elif self._enforces:
            self._problem = f"It has no secret. {_GIVE_THE_SECRET}"
        elif has_rules:
            self._log_once(VERIFIER_STOPPED, "Every request is refused.")
        # During a pause, only the rulebook tells whether there are rules.
        is_current = self._fetched is not None and self._fetched.version == version
        self.has_rules = has_rules or (is_current and self._judge.rulebook.has_rules)
        if self._enforces and has_rules and self._problem:
            self._log_once(self._problem, _CALLS_GET_503)

    def note_outage(self) -> None:
        """If authsrv went down between announcing a version and sending it, the last rules stay in force."""
        if self._has_fallback:
            self._problem = None

    async def _update(self, version: str, has_rules: bool, asked_at: float) -> None:
        if self._fetched and self._fetched.version == version:
            self._problem = None
        elif clock.ticks() >= self._retry_at:
            await self._fetch(has_rules)
        if self._problem:
            return
        if self._seen.forget_those_stored_before(asked_at):
            self._renew_judge()
        if self._needs_confirming():
            self.reporting.start()
        if self._judge.has_minute_limits:
            await self.minute_counts.catch_up()

    async def _fetch(self, has_rules: bool) -> None:
        try:
            body = await self._issuer.upload("/tool-rules", b"", enforces=",".join(FEATURES))
            fetched = msgspec.json.decode(body, type=Rulebook)
        except (UnreachableError, msgspec.DecodeError) as error:
            is_wrong_secret = isinstance(error, UnreachableError) and error.refused
            self._problem = f"authsrv refused its secret. {_GIVE_THE_SECRET}" if is_wrong_secret else f"{error}."
            self._has_fallback = self._has_fallback and not is_wrong_secret
            if is_wrong_secret or not has_rules:  # Otherwise calls are waiting, and the next poll tries again.
                self._retry_at = clock.ticks() + RETRY_AFTER
            return
        self.sent.note_accepted_changes(self._fetched or Rulebook(), fetched)
        self._fetched = fetched
        self._problem = None
        self._logged_problem = None
        self._has_fallback = has_rules
        self._renew_judge()

    def _renew_judge(self) -> None:
        if self._fetched is None:
            return
        earlier = self._judge
        self._judge = Judge(self._seen.laid_over(self._fetched))
        self._anonymous_judge = None
        self.reviews_changes = self._fetched.reviews_changes
        for listener in self._listeners:
            listener(earlier, self._judge)

    def observe(self, listed: list[Any], viewer: Viewer, *, is_first_page: bool, is_last_page: bool) -> None:
        """Take in one page of a `tools/list` result. Whatever is new in it counts at once, and is reported."""
        if self._fetched and self._seen.add(self._judge.rulebook, listed, viewer, is_first_page, is_last_page):
            self._renew_judge()
            self.reporting.start()

    async def finish_reporting(self) -> None:
        """Wait until authsrv knows of every tool that this guard has seen. Raises UnreachableError."""
        if not self._seen.has_unsent:
            return
        await asyncio.wait([self.reporting.start()], timeout=TIMEOUT)
        if self._seen.has_unsent:
            raise UnreachableError("authsrv has not taken the report of a changed tool")

    def has_accepted(self, target: Target, viewer: Viewer) -> bool:
        """Whether this caller was last sent an accepted definition of the tool."""
        if not self.reviews_changes:
            return False
        return self._judge.accepts(target, viewer.subject, self.sent.digest(viewer, target.name))

    def is_as_pinned(self, entry: Any, viewer: Viewer) -> bool:
        name = entry.get("name") if isinstance(entry, dict) else None
        if not isinstance(name, str):
            return False
        digest = tools.sighting_of(name, [entry], viewer, in_first_list=False).digest
        return self._judge.accepts(Target("tool", name), viewer.subject, digest)

    def _needs_confirming(self) -> bool:
        is_new = self._judge.rulebook.version != self._confirmed_version
        is_new = is_new or self._public_tools() != self._reported_public_tools
        return is_new or clock.ticks() - self._confirmed_at > CONFIRM_EVERY

    def _has_news(self) -> bool:
        return not self._is_retired and (self._seen.has_unsent or self._needs_confirming())

    async def _report(self) -> None:
        """Send some of the sightings, with the version of the rules that is in force here."""
        sightings = self._seen.unsent(tools.MAX_SIGHTINGS)
        report = tools.ToolReport(self._judge.rulebook.version, sightings, judges_every_request=True)
        report.public_tools = sorted(self._public_tools())
        await self._issuer.upload("/tools", msgspec.json.encode(report))
        self._seen.mark_stored(report.sightings)
        self._confirmed_version = report.enforces
        self._reported_public_tools = frozenset(report.public_tools)
        self._confirmed_at = clock.ticks()
