"""Learning an upstream's tools without waiting for a client, and probing it while nobody calls."""

import asyncio
import math

from authsrv import clock
from authsrv.guard.issuer.link import IssuerLink
from authsrv.outbound.tool_listing import ListingError
from authsrv.protocol import jsontext
from authsrv.proxy.backends.base import UpstreamBackend
from authsrv.proxy.records import log

PROBE_EVERY = 30
_LONGEST_RETRY = 600
_SHORTEST_RETRY = 1


async def monitor(backend: UpstreamBackend, link: IssuerLink, listing_slots: asyncio.Semaphore) -> None:
    """Runs for as long as the upstream is served."""
    logged = "unknown"
    while True:
        try:
            await _check(backend, link, listing_slots)
        except Exception:
            log.exception("The probe of %s failed, and will run again.", link.options.resource)
        state = backend.health.state
        if "failing" in (logged, state.health) and state.health != logged:
            log.warning("%s: %s. %s", link.options.resource, state.health, state.why)
        logged = state.health
        is_settled = state.health in ("ready", "needs sign-in")
        await asyncio.sleep(PROBE_EVERY if is_settled else min(_retry_after(backend), PROBE_EVERY))


def _retry_after(backend: UpstreamBackend) -> float:
    """As long as it has been failing, so that each wait is twice the last."""
    since = backend.health.state.since
    return PROBE_EVERY if since is None else min(max(clock.now() - since, _SHORTEST_RETRY), _LONGEST_RETRY)


async def _check(backend: UpstreamBackend, link: IssuerLink, listing_slots: asyncio.Semaphore) -> None:
    health = backend.health
    if link.tokens.revocations.pause_reason is not None:
        return
    if problem := await backend.why_unreachable():
        health.note("failing", problem)
        health.listed_at = -math.inf  # When it is back, it may be a new version.
        return
    is_failing = health.state.health == "failing"
    if clock.ticks() - health.listed_at >= (_retry_after(backend) / 2 if is_failing else backend.list_every):
        async with listing_slots:
            await _learn_tools(backend, link)


async def _learn_tools(backend: UpstreamBackend, link: IssuerLink) -> None:
    health = backend.health
    revocations = link.tokens.revocations
    await revocations.poll.wait()  # For the tools that are known, and for a pause.
    if revocations.failing or revocations.pause_reason is not None:
        return
    try:
        viewer, listed = await backend.list_tools(link)
    except ListingError as error:
        if revocations.pause_reason is not None:
            return
        if not health.has_served_a_call:  # A server may refuse authsrv itself, and serve its users all the same.
            health.note("needs sign-in" if error.wants_sign_in else "failing", f"The MCP server {error}.")
    else:
        link.tool_rules.observe(listed, viewer, is_first_page=True, is_last_page=True)
        encoded = jsontext.encode_message(listed)
        health.own_tools = None if viewer.subject.encode() in encoded else encoded  # Then it differs by user.
        if health.has_served_a_call or not backend.needs_users_credential:
            health.note("ready")
        else:
            health.note("needs sign-in", "Each user brings their own credential, and none has called lately.")
    health.listed_at = clock.ticks()
    health.has_served_a_call = False
