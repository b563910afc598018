"""One guard's link with authsrv: the parts of this package, and the loop that keeps them current."""

import asyncio
import weakref
from collections.abc import Callable, Sequence
from typing import ClassVar

from authsrv import clock
from authsrv.guard import refusals
from authsrv.guard.context import Caller
from authsrv.guard.issuer.call_log import CallLog
from authsrv.guard.issuer.client import Issuer
from authsrv.guard.issuer.credentials import CredentialClient
from authsrv.guard.issuer.open_requests import OpenRequest, OpenRequests
from authsrv.guard.issuer.reporter import Reporter
from authsrv.guard.issuer.rule_follower import RuleFollower
from authsrv.guard.issuer.tokens import TokenChecker, VerifiedToken
from authsrv.guard.options import TokenOptions
from authsrv.protocol.mcp.judge import Judge
from authsrv.protocol.oauth import jwt
from authsrv.single_flight import SharedTask

POLL_EVERY = 1
IDLE_AFTER = 60
IDLE_POLL_EVERY = 60


class IssuerLink:
    instances: ClassVar[weakref.WeakSet["IssuerLink"]] = weakref.WeakSet()
    """Every link in the process. Behind a Verifier, and in FastMCP's background tasks, a tool has only the SDK's copy
    of its token, and `of` must find the link from that. FakeIssuer uses this to reach every guard."""

    def __init__(self, options: TokenOptions, *, enforces_tool_rules: bool) -> None:
        """`enforces_tool_rules` is False for a Verifier, which never sees a call."""
        self.options = options
        self.enforces_tool_rules = enforces_tool_rules
        self.client = Issuer(options.connect_to, options.ca_file, options.secret, options.resource)
        self.call_log = CallLog(self.client)
        self.reporter = Reporter(self.client)
        self.open_requests = OpenRequests()
        self.polling = SharedTask(self._poll_while_in_use)
        self.rule_listeners: list[Callable[[Judge, Judge], None]] = []
        """Each is called with the old and the new judge when the rules, or what is known of the tools, change."""
        self.poll_listeners: set[Callable[[], None]] = set()
        """Each is called after every poll. While there are any, polling goes on without traffic."""
        self.public_tools: frozenset[str] = frozenset()
        self.base_scope_ids: Sequence[str] = ()
        """These two are from the guard's current options."""
        self._idle_polling = SharedTask(self._poll_while_idle)
        self._start_afresh()
        self.instances.add(self)

    @classmethod
    def of(cls, caller: Caller) -> "IssuerLink | None":
        """The link through which this caller's token was verified."""
        if isinstance(caller._checked_by, cls):
            return caller._checked_by
        audiences = jwt.audiences(dict(caller.claims))
        for link in cls.instances:
            if link.options.issuer == caller.claims.get("iss") and link.options.resource in audiences:
                return link
        return None

    def reset(self) -> None:
        """Forget what was learned from the issuer, and what it has yet to be told: FakeIssuer's calls are not real."""
        self.call_log.discard()
        self.tool_rules.retire()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.tool_rules = RuleFollower(
            self.client, self.rule_listeners, lambda: self.public_tools, enforces=self.enforces_tool_rules
        )
        self.tokens = TokenChecker(self)
        self.credentials = CredentialClient(self.client, self.tokens.revocations)

    @property
    def admits_anonymous(self) -> bool:
        """A resource that is only for some users has no public tools."""
        revocations = self.tokens.revocations
        is_open_to_all = revocations.is_open_to_all and revocations.limited_scope_ids.isdisjoint(self.base_scope_ids)
        return is_open_to_all and bool(self.public_tools)

    def announce(self) -> None:
        """Let authsrv know, before any request comes, that this guard is here and enforces tool rules."""
        self.reporter.report_startup()
        if self.tool_rules.accepts_reports:  # After a reload, its public tools may be others.
            self.tool_rules.reporting.resume()
        self._keep_in_touch()

    def is_active_on(self, loop: asyncio.AbstractEventLoop) -> bool:
        return any(job.is_running_on(loop) for job in (self.polling, self._idle_polling, self.reporter.sending))

    def watch(self, token: VerifiedToken) -> OpenRequest | None:
        """Cancel the current task when its token ends, for as long as the result is in `open_requests`."""
        task = asyncio.current_task()
        if task is None:
            return None
        request = OpenRequest(task, token)
        self.open_requests.add(request)
        if not self.polling.is_running_on(task.get_loop()):
            self.polling.start()
        return request

    def _keep_in_touch(self) -> None:
        """Poll now and then even without traffic, so that authsrv knows that a guard enforces its tool rules."""
        if self.enforces_tool_rules and self.options.secret:
            self._idle_polling.start()

    async def _poll_while_idle(self) -> None:
        while True:
            await self.tokens.revocations.poll.wait()
            await asyncio.sleep(IDLE_POLL_EVERY)

    async def _poll_while_in_use(self) -> None:
        """Runs while there is traffic, so that no request waits on a poll and no stream outlives its token."""
        self._keep_in_touch()
        loop = asyncio.get_running_loop()
        while self.open_requests or self.poll_listeners or clock.ticks() - self.tokens.last_used_at < IDLE_AFTER:
            poll = self.tokens.revocations.poll.start()
            self.tokens.keys.keep_fresh()
            self.call_log.sending.resume()
            self.tool_rules.minute_counts.sending.resume()
            next_poll_at = loop.time() + POLL_EVERY
            await asyncio.wait([poll], timeout=POLL_EVERY)
            self._end_requests()
            for listener in list(self.poll_listeners):
                listener()
            await asyncio.sleep(next_poll_at - loop.time())

    def _end_requests(self) -> None:
        revocations = self.tokens.revocations
        is_in_outage = revocations.failing and not revocations.is_current()
        if revocations.pause_reason is not None:
            self.open_requests.end_all(refusals.why_paused(revocations.pause_reason))
        elif is_in_outage and self.options.on_outage == "refuse":
            self.open_requests.end_all("the authorization server cannot be reached")
        else:
            self.open_requests.end_those_without_access(self.tokens, admits_anonymous=self.admits_anonymous)

    async def close(self) -> None:
        """Stop the background jobs, send the rest of the call log, and close the connections."""
        await self.reporter.sending.stop()
        await self.polling.stop()
        await self._idle_polling.stop()
        await self.tokens.revocations.poll.stop()
        await self.tokens.keys.fetch.stop()
        await self.tool_rules.reporting.stop()
        await self.tool_rules.minute_counts.sending.flush()
        await self.call_log.flush()
        await self.client.close()


def link_with_secret(caller: Caller, feature: str) -> IssuerLink:
    """The caller's link, for a feature that must authenticate to authsrv as the resource."""
    link = IssuerLink.of(caller)
    if link is None or link.options.secret is None:
        raise RuntimeError(
            f"{feature} needs the guard's secret=, from `authsrv resource add` or `resource rotate-secret`"
        )
    return link
