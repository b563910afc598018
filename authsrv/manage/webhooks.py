"""Webhooks. `jobs.webhooks` sends their messages."""

import base64
import secrets
from typing import Annotated

from pydantic.dataclasses import dataclass
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from authsrv.core.db.models import Webhook
from authsrv.core.records import events
from authsrv.manage.base import inputs, listing
from authsrv.manage.base.effects import Outcome
from authsrv.manage.base.inputs import STRICT, AllowPrivate, ById, ask
from authsrv.manage.base.kind import Kind
from authsrv.manage.base.listing import Moment, View
from authsrv.manage.base.operation import Operation
from authsrv.protocol import secret, urls
from authsrv.protocol.errors import InputError, NotFoundError

MAX_WEBHOOKS = 20


@dataclass(frozen=True, config=STRICT)
class NewWebhook:
    url: Annotated[str, ask("URL", "Told of pending reviews, changed clients and token reuse.")]
    allow_private: AllowPrivate = False


class WebhookView(View):
    id: str
    origin: str
    allow_private: bool
    tried_at: Moment | None
    failure: str | None


KIND = Kind(
    "webhooks",
    "URLs that are told of pending reviews, changed clients and token reuse.",
    listing.of_table(
        WebhookView, Webhook.id, Webhook.origin, when_empty="No webhooks. Add one with `authsrv webhook add URL`."
    ),
)


@KIND.action("add", "Add a webhook", previewed=False)
def add(op: Operation, given: NewWebhook) -> Outcome:
    url = urls.parse(inputs.check_url("the webhook's URL", given.url, given.allow_private))
    if (op.db.scalar(select(func.count()).select_from(Webhook)) or 0) >= MAX_WEBHOOKS:
        raise InputError(f"there may be at most {MAX_WEBHOOKS} webhooks")
    webhook_id = secret.new_id()[:10]
    signing_key = secrets.token_bytes(32)
    # Chat services put a secret in the URL, so it is stored encrypted, and only its origin is ever shown.
    op.db.add(
        Webhook(
            id=webhook_id,
            origin=url.origin,
            url_encrypted=op.instance.keys.encrypt(url.href.encode(), f"webhook url {webhook_id}"),
            secret_encrypted=op.instance.keys.encrypt(signing_key, f"webhook {webhook_id}"),
            allow_private=given.allow_private,
        )
    )
    op.audit("webhook.add", webhook_id, origin=url.origin)
    op.secrets["secret"] = f"whsec_{base64.b64encode(signing_key).decode()}"
    return Outcome(
        "Adding the webhook", id=webhook_id, record={"id": webhook_id}, advice="The signing secret is shown once."
    )


@KIND.action_on(ById, "remove", "Remove the webhook", "Removing it drops its unsent messages, and")
def remove(op: Operation, webhook_id: str) -> None:
    webhook = _require(op.db, webhook_id)
    op.db.delete(webhook)
    op.audit("webhook.remove", webhook.id, origin=webhook.origin)


@KIND.action_on(ById, "test", "Send a test", "Queueing a test message", previewed=False)
def send_test(op: Operation, webhook_id: str) -> None:
    """Queue a test message, which a running server sends."""
    webhook = _require(op.db, webhook_id)
    events.notify(op.db, "test", "A test from authsrv.", webhook.id)
    op.audit("webhook.test", webhook.id)


def _require(db: Session, webhook_id: str) -> Webhook:
    webhook = db.get(Webhook, webhook_id.strip())
    if webhook is None:
        raise NotFoundError(f"there is no webhook {webhook_id!r}")
    return webhook
