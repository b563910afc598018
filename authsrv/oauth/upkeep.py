"""What a running server does by itself."""

import asyncio
import itertools
import logging

from sqlalchemy.exc import SQLAlchemyError

from authsrv.core import sweep
from authsrv.core.instance import Instance
from authsrv.oauth import reconcile

log = logging.getLogger(__name__)

BEAT_EVERY = 5
SWEEP_EVERY = 60


async def run(instance: Instance) -> None:
    for second in itertools.count(1):
        await asyncio.sleep(1)
        try:
            if second % BEAT_EVERY == 0 or instance.uptime.interrupted:
                await instance.database.write(instance.uptime.beat)
            if await instance.database.read(reconcile.has_expired_rules):
                await instance.database.write(reconcile.expire_rules)
            while second % SWEEP_EVERY == 0 and await instance.database.write(sweep.sweep):
                pass
        except SQLAlchemyError as error:
            if not instance.uptime.interrupted:
                log.error("The database is unavailable: %s", error)
            instance.uptime.interrupted = True
