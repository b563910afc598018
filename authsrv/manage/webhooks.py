"""Managing webhooks."""

import base64
import secrets
from typing import Annotated

from pydantic.dataclasses import dataclass
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from authsrv.core.db.models import Webhook
from authsrv.core.keys import Keys
from authsrv.core.records import events
from authsrv.manage.inputs import STRICT, ask, check_url
from authsrv.protocol import secret, urls
from authsrv.protocol.errors import InputError, NotFoundError

MAX_WEBHOOKS = 20


@dataclass(frozen=True, config=STRICT)
class NewWebhook:
    url: Annotated[str, ask("URL", "Told of pending reviews, changed clients and token reuse.")]
    allow_private: Annotated[bool, ask("It is on a private network", "Also allows plain http.")] = False


def add(db: Session, actor: str, vault: Keys, wanted: NewWebhook) -> tuple[str, str]:
    """Returns its id and its signing secret. Chat services put a secret in the URL, so only its origin is shown."""
    url = urls.parse(check_url("the webhook's URL", wanted.url, wanted.allow_private))
    if (db.scalar(select(func.count()).select_from(Webhook)) or 0) >= MAX_WEBHOOKS:
        raise InputError(f"there may be at most {MAX_WEBHOOKS} webhooks")
    webhook_id, key = secret.new_id()[:10], secrets.token_bytes(32)
    db.add(
        Webhook(
            id=webhook_id,
            origin=url.origin,
            url_encrypted=vault.encrypt(url.href.encode(), f"webhook url {webhook_id}"),
            secret_encrypted=vault.encrypt(key, f"webhook {webhook_id}"),
            allow_private=wanted.allow_private,
        )
    )
    events.audit(db, actor, "webhook.add", webhook_id, origin=url.origin)
    return webhook_id, f"whsec_{base64.b64encode(key).decode()}"


def _named(db: Session, webhook_id: str) -> Webhook:
    webhook = db.get(Webhook, webhook_id.strip())
    if webhook is None:
        raise NotFoundError(f"there is no webhook {webhook_id!r}")
    return webhook


def remove(db: Session, actor: str, webhook_id: str) -> None:
    db.delete(webhook := _named(db, webhook_id))
    events.audit(db, actor, "webhook.remove", webhook.id, origin=webhook.origin)


def send_test(db: Session, actor: str, webhook_id: str) -> None:
    events.notify(db, "test", "A test from authsrv.", _named(db, webhook_id).id)
    events.audit(db, actor, "webhook.test", webhook_id.strip())
