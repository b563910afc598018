"""Sending queued notifications, signed as the Standard Webhooks specification says."""

import asyncio
import base64
import hmac

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.core.db.models import Delivery, Webhook
from authsrv.core.instance import Instance
from authsrv.core.outbound.fetch import FetchError

RETRY_AFTER = (10, 60, 300, 1800, 3 * 3600, 12 * 3600)
_AT_ONCE = 10


def _due(db: Session) -> list[tuple[Delivery, Webhook]]:
    due = select(Delivery, Webhook).join(Webhook).where(Delivery.due_at <= clock.now()).order_by(Delivery.due_at)
    return [(delivery, webhook) for delivery, webhook in db.execute(due.limit(_AT_ONCE))]


async def deliver_due(instance: Instance) -> None:
    await asyncio.gather(*(_deliver(instance, *pair) for pair in await instance.database.read(_due)))


def _claim(db: Session, delivery: Delivery) -> bool:
    """Booking the next try first means that one process sends, and that a crash loses nothing."""
    wait = RETRY_AFTER[min(delivery.tries, len(RETRY_AFTER) - 1)]
    untried = update(Delivery).where(Delivery.id == delivery.id, Delivery.tries == delivery.tries)
    return (
        db.scalar(untried.values(tries=delivery.tries + 1, due_at=clock.now() + wait).returning(Delivery.id))
        is not None
    )


async def _deliver(instance: Instance, delivery: Delivery, webhook: Webhook) -> None:
    if not await instance.database.write(_claim, delivery):
        return
    sent_at, key = str(int(clock.now())), instance.keys.decrypt(webhook.secret_encrypted, f"webhook {webhook.id}")
    signature = hmac.digest(key, f"{delivery.id}.{sent_at}.{delivery.body}".encode(), "sha256")
    headers = {
        "content-type": "application/json",
        "webhook-id": delivery.id,
        "webhook-timestamp": sent_at,
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }
    url, failure = instance.keys.decrypt(webhook.url_encrypted, f"webhook url {webhook.id}").decode(), None
    try:
        await instance.fetcher.post(url, delivery.body.encode(), headers, private=webhook.allow_private)
    except FetchError as error:
        failure = error.detail
    await instance.database.write(_record, delivery, failure)


def _record(db: Session, delivery: Delivery, failure: str | None) -> None:
    db.execute(update(Webhook).where(Webhook.id == delivery.webhook_id).values(tried_at=clock.now(), failure=failure))
    if failure is None or delivery.tries >= len(RETRY_AFTER):
        db.execute(delete(Delivery).where(Delivery.id == delivery.id))
