"""Sending queued notifications, signed as the Standard Webhooks specification says."""

import asyncio
import base64
import hmac
import re
from http import HTTPStatus

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.outbound.fetch import FetchError
from authsrv.outbound.fetched_reply import FetchedReply
from authsrv.server.core.db.models import Delivery, Webhook
from authsrv.server.core.instance import Instance
from authsrv.server.core.records import events
from authsrv.server.jobs import chat_formats

RETRY_DELAYS = (10, 60, 300, 1800, 3 * 3600, 12 * 3600)
TIMEOUT = 30
_MAX_RETRY_AFTER = 12 * 3600
_BATCH_SIZE = 10


def _find_due(db: Session) -> list[tuple[Delivery, Webhook]]:
    due = select(Delivery, Webhook).join(Webhook).where(Delivery.due_at <= clock.now()).order_by(Delivery.due_at)
    return [(delivery, webhook) for delivery, webhook in db.execute(due.limit(_BATCH_SIZE))]


async def deliver_due(instance: Instance) -> None:
    """Runs of this may overlap, so that a slow receiver holds up no other."""
    due = await instance.database.read(_find_due)
    await asyncio.gather(*(_deliver(instance, delivery, webhook) for delivery, webhook in due))


def _retry_delay(delivery: Delivery) -> int:
    return RETRY_DELAYS[min(delivery.tries, len(RETRY_DELAYS) - 1)]


def _claim(db: Session, delivery: Delivery) -> bool:
    """Take a delivery for this process. Of any concurrent callers, exactly one gets True.

    The retry is scheduled before sending, so that a crash does not lose the message.
    """
    claim = (
        update(Delivery)
        .where(Delivery.id == delivery.id, Delivery.tries == delivery.tries)
        .values(tries=delivery.tries + 1, due_at=clock.now() + TIMEOUT + _retry_delay(delivery))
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
    try:
        reply = await instance.fetcher.post(url, body.encode(), headers, private=webhook.allow_private, seconds=TIMEOUT)
    except FetchError as error:
        return await instance.database.write(_record_failure, delivery, error.remedy or error.detail, 0)
    if 200 <= reply.status < 300:
        await instance.database.write(_record_success, delivery)
    elif reply.status == HTTPStatus.GONE:
        await instance.database.write(_stop_sending, webhook)
    else:
        failure = f"it answered with status {reply.status}"
        if reply.is_redirect:
            failure += ", and redirects are not followed"
        await instance.database.write(_record_failure, delivery, failure, _retry_after(reply))


def _retry_after(reply: FetchedReply) -> int:
    seconds = reply.headers.get("retry-after", "").strip()
    return min(int(seconds), _MAX_RETRY_AFTER) if re.fullmatch("[0-9]{1,9}", seconds) else 0


def _note_try(db: Session, webhook_id: str, failure: str | None) -> None:
    in_use = update(Webhook).where(Webhook.id == webhook_id, ~Webhook.is_gone)
    db.execute(in_use.values(tried_at=clock.now(), failure=failure))


def _record_success(db: Session, delivery: Delivery) -> None:
    _note_try(db, delivery.webhook_id, None)
    db.execute(delete(Delivery).where(Delivery.id == delivery.id))


def _record_failure(db: Session, delivery: Delivery, failure: str, retry_after: int) -> None:
    _note_try(db, delivery.webhook_id, failure)
    if delivery.tries >= len(RETRY_DELAYS):
        db.execute(delete(Delivery).where(Delivery.id == delivery.id))
    else:
        due_at = clock.now() + max(_retry_delay(delivery), retry_after)
        db.execute(update(Delivery).where(Delivery.id == delivery.id).values(due_at=due_at))


def _stop_sending(db: Session, webhook: Webhook) -> None:
    failure = "it answered 410 Gone, so nothing is sent until you change its URL or send a test"
    unchanged = update(Webhook).where(
        Webhook.id == webhook.id, Webhook.url_encrypted == webhook.url_encrypted, ~Webhook.is_gone
    )
    if db.scalar(unchanged.values(tried_at=clock.now(), failure=failure, is_gone=True).returning(Webhook.id)) is None:
        return
    db.execute(delete(Delivery).where(Delivery.webhook_id == webhook.id))
    events.audit(db, events.SERVER, "webhook.stop", webhook.id, why="it answered 410 Gone")
