"""The jobs that a running server repeats, and how often."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from sqlalchemy.exc import SQLAlchemyError

from authsrv.core.db.models import Attempt
from authsrv.core.instance import Instance
from authsrv.core.records import timeline
from authsrv.jobs import key_rotation, rule_expiry, sweep, webhooks

log = logging.getLogger(__name__)


async def beat(instance: Instance) -> None:
    """Record that the server is up, so that time when it was not can be told apart."""
    await instance.database.write(instance.uptime.beat)


async def store_attempts(instance: Instance) -> None:
    if trails := instance.timeline.take():
        await instance.database.write(timeline.store, trails)


async def expire_rules(instance: Instance) -> None:
    if await instance.database.read(rule_expiry.has_expired_rules):
        await instance.database.write(rule_expiry.expire_rules)


async def clean_up(instance: Instance) -> None:
    await instance.database.write(key_rotation.rotate_if_due, instance)
    await instance.database.write(timeline.trim, timeline.MAX_ATTEMPTS, Attempt.user.is_not(None))
    while await instance.database.write(sweep.sweep):
        pass


_EVERY_SECONDS = {beat: 5, store_attempts: 0.5, expire_rules: 0.5, webhooks.deliver_due: 1, clean_up: 60}


async def _repeat(instance: Instance, job: Callable[[Instance], Awaitable[None]], seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        try:
            await job(instance)
        except SQLAlchemyError as error:
            if not instance.uptime.interrupted:
                log.error("The database is unavailable: %s", error)
            instance.uptime.interrupted = True
        except Exception:
            log.exception("A background job failed, and will run again.")


@asynccontextmanager
async def running(instance: Instance) -> AsyncIterator[None]:
    await beat(instance)
    tasks = [asyncio.create_task(_repeat(instance, job, seconds)) for job, seconds in _EVERY_SECONDS.items()]
    yield
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    with suppress(SQLAlchemyError):
        await store_attempts(instance)
