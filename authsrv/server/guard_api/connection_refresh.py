"""Refreshing a connection's token as it is asked for. One process does it, and all others wait."""

import asyncio
import logging
import math
from functools import partial

from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.outbound import fetch
from authsrv.protocol.errors import Refusal
from authsrv.server.connections import oauth, upkeep, vault
from authsrv.server.connections.leases import REFRESHING
from authsrv.server.connections.vault import Credential
from authsrv.server.core.db import state, versions
from authsrv.server.core.db.database import FetchFirst
from authsrv.server.core.db.models import Connection, Service, User
from authsrv.server.core.instance import Instance
from authsrv.server.core.keys import Keys
from authsrv.server.core.records import events
from authsrv.server.guard_api.revocation_feed import RevocationFeed

log = logging.getLogger(__name__)

PAUSE_AFTER_FAILURE = 5
MAX_WAIT_FOR_REFRESH = 2 * fetch.DEADLINE


def require_fresh(db: Session, instance: Instance, feed: RevocationFeed, connection: Connection, until: float) -> None:
    """Leave the transaction to refresh the token, or to wait for whoever is doing so, until a time in ticks.

    After that, return if the token still works, and else refuse.
    """
    now = clock.now()
    is_due = connection.refresh_at is not None and connection.refresh_at <= now
    if is_due and connection.failed_at + PAUSE_AFTER_FAILURE <= now and clock.ticks() < until:
        if REFRESHING.take(connection):
            raise FetchFirst(partial(_begin_refresh, instance, connection.service, connection), commit=True)
        lease_left = REFRESHING.seconds_left(connection)
        if not vault.has_expired(connection):  # The old token will do, if the new one is slow to come.
            lease_left -= REFRESHING.seconds - MAX_WAIT_FOR_REFRESH
        if lease_left > 0:
            newest = int(state.get(db, state.REVOCATION_POSITION) or 0)
            give_up_at = min(until, clock.ticks() + lease_left)
            raise FetchFirst(partial(feed.wait_until_listed, versions.id_of(connection), newest, give_up_at))
    if vault.has_expired(connection):
        raise _not_refreshed(instance, connection)


def _not_refreshed(instance: Instance, connection: Connection) -> Refusal:
    lease_left = math.ceil(REFRESHING.seconds_left(connection))
    if lease_left <= 0 or connection.id in instance.refreshes:
        return oauth.remote_server(connection.service).unreachable("its token has expired, and was not refreshed")
    return Refusal(
        "temporarily_unavailable",
        f"Another process of the authorization server began to renew your token for {connection.service.label}, and "
        f"has not finished. It may have been stopped. Try again in {lease_left} seconds at the latest.",
        reason="refresh unfinished",
        remedy="None. A second refresh while the first may be under way could cost the user their connection.",
        status=503,
        retry_after=lease_left,
    )


async def _begin_refresh(instance: Instance, service: Service, leased: Connection) -> None:
    """The request waits only so long. The refresh goes on, since the service may already have spent the old token."""
    task = asyncio.create_task(_refresh(instance, service, leased))
    instance.refreshes[leased.id] = task
    task.add_done_callback(partial(_forget, instance, leased.id))
    await asyncio.wait([task], timeout=MAX_WAIT_FOR_REFRESH)
    if task.done():
        task.result()
    else:
        task.add_done_callback(_log_late_failure)


def _forget(instance: Instance, connection_id: str, task: asyncio.Task[None]) -> None:
    if instance.refreshes.get(connection_id) is task:
        del instance.refreshes[connection_id]


def _log_late_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and task.exception():
        log.warning("A connection could not be refreshed: %s", task.exception())


async def _refresh(instance: Instance, service: Service, leased: Connection) -> None:
    try:
        fresh = await upkeep.refresh(instance, service, vault.read(instance.keys, leased))
    except Refusal as refusal:
        is_refused = oauth.may_have_ended_the_grant(refusal)
        await instance.database.write(_record_failure, instance.keys, leased, is_refused)
        must_connect_again = is_refused and leased.times_refused + 1 >= vault.GIVE_UP_AFTER
        if vault.has_expired(leased) and not must_connect_again:
            raise
        events.report(refusal)
        return
    while True:
        try:
            unwanted = await instance.database.write(_record_refresh, instance, service, leased, fresh)
            break
        except SQLAlchemyError:
            # The old token is spent, so a database that is briefly unavailable is waited for.
            if REFRESHING.seconds_left(leased) < 0:
                raise
            await asyncio.sleep(0.5)
    await oauth.revoke_all(instance, service, unwanted)


def _is_unchanged(keys: Keys, connection: Connection, leased: Connection) -> bool:
    return vault.read(keys, connection) == vault.read(keys, leased)


def _record_failure(db: Session, keys: Keys, leased: Connection, is_refused: bool) -> None:
    connection = db.get(Connection, leased.id, with_for_update=True)
    if connection and _is_unchanged(keys, connection, leased):
        REFRESHING.release(connection)
        connection.failed_at = clock.now()
        connection.times_refused = connection.times_refused + 1 if is_refused else 0


def _record_refresh(
    db: Session, instance: Instance, service: Service, leased: Connection, fresh: Credential | None
) -> list[Credential | None]:
    """`fresh` is None if the service has ended the grant. Returns the credentials that are left to revoke."""
    keys = instance.keys
    connection = db.get(Connection, leased.id, with_for_update=True)
    if connection is None:  # The user has removed it meanwhile.
        return [fresh]
    replaced = vault.read_replaced(keys, connection)
    if not _is_unchanged(keys, connection, leased):
        # The user has connected again meanwhile, and that credential stays.
        if fresh:
            vault.write(keys, connection, vault.read(keys, connection), [*replaced, fresh])
        return []
    if fresh:
        vault.store(keys, connection, fresh, replaced)
        return []
    user = db.get_one(User, connection.user_id)
    events.audit(db, events.SERVER, "connection.remove", service.name, user=user.name, why="ended there")
    db.delete(connection)
    return replaced
