"""Sending queued notifications, signed as the Standard Webhooks specification says."""

import asyncio
import base64
import hmac

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.outbound.fetch import FetchError
from authsrv.server.core.db.models import Delivery, Webhook
from authsrv.server.core.instance import Instance
from authsrv.server.jobs import chat_formats

RETRY_DELAYS = (10, 60, 300, 1800, 3 * 3600, 12 * 3600)
_BATCH_SIZE = 10


def _find_due(db: Session) -> list[tuple[Delivery, Webhook]]:
    due = select(Delivery, Webhook).join(Webhook).where(Delivery.due_at <= clock.now()).order_by(Delivery.due_at)
    return [(delivery, webhook) for delivery, webhook in db.execute(due.limit(_BATCH_SIZE))]


async def deliver_due(instance: Instance) -> None:
    due = await instance.database.read(_find_due)
    await asyncio.gather(*(_deliver(instance, delivery, webhook) for delivery, webhook in due))


def _claim(db: Session, delivery: Delivery) -> bool:
    """Take a delivery for this process. Of any concurrent callers, exactly one gets True.

    The retry is scheduled before sending, so that a crash does not lose the message.
    """
    delay = RETRY_DELAYS[min(delivery.tries, len(RETRY_DELAYS) - 1)]
    claim = (
        update(Delivery)
        .where(Delivery.id == delivery.id, Delivery.tries == delivery.tries)
        .values(tries=delivery.tries + 1, due_at=clock.now() + delay)
    )
    return db.scalar(claim.returning(Delivery.id)) is not None


async def _deliver(instance: Instance, delivery: Delivery, webhook: Webhook) -> None:
    if not await instance.database.write(_claim, delivery):
        return
    url = instance.keys.decrypt(webhook.url_encrypted, f"webhook url {webhook.id}").decode()
    body = chat_formats.body_for(webhook.format, url, delivery.body)
    sent_at = str(int(clock.now()))
    key = instance.keys.decrypt(webhook.secret_encrypted, f"webhook {webhook.id}")
    signature = hmac.digest(key, f"{delivery.id}.{sent_at}.{body}".encode(), "sha256")
    headers = {
        "content-type": "application/json",
        "webhook-id": delivery.id,
        "webhook-timestamp": sent_at,
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }
    failure = None
    try:
        await instance.fetcher.post(url, body.encode(), headers, private=webhook.allow_private)
    except FetchError as error:
        failure = error.remedy or error.detail
    await instance.database.write(_record_result, delivery, failure)


def _record_result(db: Session, delivery: Delivery, failure: str | None) -> None:
    """Note the result on the webhook, and drop the delivery if it succeeded or has no retries left."""
    db.execute(update(Webhook).where(Webhook.id == delivery.webhook_id).values(tried_at=clock.now(), failure=failure))
    if failure is None or delivery.tries >= len(RETRY_DELAYS):
        db.execute(delete(Delivery).where(Delivery.id == delivery.id))
