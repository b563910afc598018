"""The jobs that a running server repeats, and how often."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

from sqlalchemy.exc import SQLAlchemyError

from authsrv import tracing
from authsrv.server.core.db.models import Attempt
from authsrv.server.core.instance import Instance
from authsrv.server.core.records import timeline
from authsrv.server.jobs import key_rotation, rule_expiry, server_alerts, sweep, webhooks
from authsrv.server.jobs.job_clock import JobClock
from authsrv.server.tools import approvals, call_alerts

log = logging.getLogger(__name__)
_MAX_OVERLAPPING = webhooks.TIMEOUT + 2


async def beat(instance: Instance) -> None:
    """Record that the server is up, so that time when it was not can be told apart."""
    await instance.database.write(instance.uptime.beat)


async def store_attempts(instance: Instance) -> None:
    if trails := instance.timeline.take():
        await instance.database.write(timeline.store, trails)


async def expire_rules(instance: Instance, job_clock: JobClock) -> None:
    steady_now = job_clock.now()
    if await instance.database.read(rule_expiry.has_expired_rules, steady_now):
        await instance.database.write(rule_expiry.expire_rules, steady_now)


async def clean_up(instance: Instance, job_clock: JobClock) -> None:
    now = job_clock.now()
    await instance.database.write(job_clock.save)
    await instance.database.write(key_rotation.rotate_if_due, instance, now)
    await instance.database.write(timeline.trim, timeline.MAX_ATTEMPTS, Attempt.user.is_not(None))
    while await instance.database.write(sweep.sweep, now, instance.settings.audit_retention):
        pass
    while await instance.database.write(sweep.sweep_calls, now, instance.settings):
        pass


async def expire_approvals(instance: Instance, job_clock: JobClock) -> None:
    steady_now = job_clock.now()
    while await instance.database.read(approvals.has_expired, steady_now):
        await instance.database.write(approvals.expire, steady_now)


async def send_alerts(instance: Instance) -> None:
    for resource, state in await instance.database.read(server_alerts.find_news, instance.uptime):
        await instance.database.write(server_alerts.announce, resource, state)
    if await instance.database.read(call_alerts.has_unannounced_overflow):
        await instance.database.write(call_alerts.announce_overflow)


async def repeat(instance: Instance, job: Callable[[], Awaitable[None]], seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        await _run_logged(instance, job)


async def repeat_overlapping(instance: Instance, job: Callable[[], Awaitable[None]], seconds: float) -> None:
    """Like `repeat`, but a run does not wait for the end of the last one, up to a bound."""
    places = asyncio.Semaphore(_MAX_OVERLAPPING)
    async with asyncio.TaskGroup() as runs:
        while True:
            await asyncio.sleep(seconds)
            await places.acquire()
            runs.create_task(_run_logged(instance, job)).add_done_callback(lambda _: places.release())


async def _run_logged(instance: Instance, job: Callable[[], Awaitable[None]]) -> None:
    try:
        await job()
    except SQLAlchemyError as error:
        if not instance.uptime.interrupted:
            log.error("The database is unavailable: %s", error)
        instance.uptime.interrupted = True
    except Exception:
        log.exception("A background job failed, and will run again.")


@asynccontextmanager
async def running(instance: Instance) -> AsyncIterator[None]:
    await beat(instance)
    job_clock = await instance.database.read(JobClock)
    every_seconds: dict[Callable[[], Awaitable[None]], float] = {
        partial(beat, instance): 5,
        partial(store_attempts, instance): 0.5,
        partial(expire_rules, instance, job_clock): 0.5,
        partial(expire_approvals, instance, job_clock): 5,
        partial(send_alerts, instance): 5,
        partial(clean_up, instance, job_clock): 60,
    }
    if instance.database.watchdog:
        every_seconds[instance.database.watchdog.check] = 1
    tasks = [asyncio.create_task(repeat(instance, job, seconds)) for job, seconds in every_seconds.items()]
    tasks.append(asyncio.create_task(repeat_overlapping(instance, partial(webhooks.deliver_due, instance), 1)))
    yield
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    with suppress(SQLAlchemyError, TimeoutError):
        async with asyncio.timeout(5):
            await store_attempts(instance)
    await asyncio.gather(*instance.refreshes.values(), return_exceptions=True)
    await tracing.flush()
