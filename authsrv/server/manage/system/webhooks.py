"""Webhooks. `jobs.webhooks` sends their messages."""

import base64
import fnmatch
import secrets
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic.dataclasses import dataclass
from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.protocol import secret, text, urls
from authsrv.protocol.errors import InputError, NotFoundError
from authsrv.server.core.db.models import Webhook
from authsrv.server.core.records import differences, events
from authsrv.server.core.records.differences import SecretChange
from authsrv.server.manage.base import inputs, listing
from authsrv.server.manage.base.effects import Outcome
from authsrv.server.manage.base.inputs import STRICT, AllowPrivate, ById, Flag, Form, ask, hidden_text
from authsrv.server.manage.base.kind import Kind
from authsrv.server.manage.base.listing import Moment, View
from authsrv.server.manage.base.operation import Operation

MAX_WEBHOOKS = 20
_MAX_EVENTS = 50
_SECRET_ADVICE = "The signing secret is shown once."
_Format = Literal["", "json", "slack", "discord", "google-chat", "mattermost", "teams"]
Format = Annotated[_Format, ask("Format", "By the URL's host, if empty.")]
Name = Annotated[str, ask("Name", "To tell it from others on the same host.")]
Events = Annotated[
    Sequence[str],
    ask("Only these events", "With none, it gets all."),
    Flag("--event", "Only this event, or those that match a glob such as server.*.", "PATTERN", never_empty=True),
    Form(picks="events"),
]


@dataclass(frozen=True, config=STRICT)
class NewWebhook:
    url: Annotated[str, ask("URL")]
    allow_private: AllowPrivate = False
    name: Name = ""
    format: Format = ""
    events: Events = ()


@dataclass(frozen=True, config=STRICT)
class WebhookChange(ById):
    name: Name = ""
    url: Annotated[str, hidden_text("URL", "Leave it empty to keep the present one."), Flag("--url")] = ""
    format: Format = ""
    allow_private: AllowPrivate = False
    events: Events = ()


class WebhookView(View):
    id: str
    origin: str
    allow_private: bool
    tried_at: Moment | None
    failure: str | None
    name: str
    format: str
    events: list[str] = Field(description="With none, it gets all.")


KIND = Kind(
    "webhooks",
    "URLs that are told of what needs a person, such as a waiting approval or a failing server.",
    listing.of_table(
        WebhookView,
        Webhook.id,
        Webhook.origin,
        Webhook.name,
        when_empty="No webhooks. Add one with `authsrv webhook add URL`.",
    ),
    key="id",
)


def _settings(webhook: Webhook) -> dict[str, Any]:
    return {name: getattr(webhook, name) for name in ("name", "origin", "format", "allow_private", "events")}


def _label(webhook: Webhook) -> str:
    return webhook.name or webhook.origin


def _store(op: Operation, webhook: Webhook, url: str, wanted: NewWebhook | WebhookChange) -> None:
    """Chat services put a secret in the URL, so it is stored encrypted, and only its origin is ever shown."""
    parsed = urls.parse(inputs.check_url("the webhook's URL", url, wanted.allow_private))
    webhook.origin = parsed.origin
    webhook.url_encrypted = op.instance.keys.encrypt(parsed.href.encode(), f"webhook url {webhook.id}")
    webhook.name = text.clean(wanted.name, 80)
    webhook.format = wanted.format
    webhook.allow_private = wanted.allow_private
    webhook.events = _check_events(wanted.events)


def _check_events(typed: Sequence[str]) -> list[str]:
    globs = sorted({glob.strip().lower() for one in typed for glob in one.split(",")})
    if len(globs) > _MAX_EVENTS:
        raise InputError(f"a webhook may name at most {_MAX_EVENTS} events")
    for glob in globs:
        if not fnmatch.filter(events.NOTIFIED, glob):
            hint = text.did_you_mean(glob, events.NOTIFIED) or f" They are {', '.join(events.NOTIFIED)}."
            raise InputError(f"no event matches {text.clean(glob, 60)!r}.{hint}")
    return globs


def _url_of(op: Operation, webhook: Webhook) -> str:
    return op.instance.keys.decrypt(webhook.url_encrypted, f"webhook url {webhook.id}").decode()


def _new_secret(op: Operation, webhook: Webhook) -> None:
    signing_key = secrets.token_bytes(32)
    webhook.secret_encrypted = op.instance.keys.encrypt(signing_key, f"webhook {webhook.id}")
    op.secrets["secret"] = f"whsec_{base64.b64encode(signing_key).decode()}"


@KIND.action("add", "Add a webhook", previewed=False)
def add(op: Operation, given: NewWebhook) -> Outcome:
    webhook = Webhook(id=secret.new_id()[:10])
    _store(op, webhook, given.url, given)
    others = op.db.scalars(select(Webhook)).all()
    if len(others) >= MAX_WEBHOOKS:
        raise InputError(f"there may be at most {MAX_WEBHOOKS} webhooks")
    if same := next((other for other in others if _url_of(op, other) == _url_of(op, webhook)), None):
        op.note_repeat(f"The webhook {_label(same)} has that URL already.")
    _new_secret(op, webhook)
    op.db.add(webhook)
    added = differences.between("webhook", _label(webhook), None, _settings(webhook))
    op.changed("webhook.add", webhook.id, added, origin=webhook.origin)
    return Outcome("Adding the webhook", id=webhook.id, record={"id": webhook.id}, advice=_SECRET_ADVICE)


def _current(db: Session, webhook_id: str) -> WebhookChange:
    webhook: Any = _require(db, webhook_id)
    return WebhookChange(
        webhook.id, name=webhook.name, format=webhook.format, allow_private=webhook.allow_private, events=webhook.events
    )


@KIND.action("change", "Change the webhook", current=_current)
def _change(op: Operation, given: WebhookChange) -> Outcome:
    webhook = _require(op.db, given.id)
    before = _settings(webhook)
    _store(op, webhook, given.url.strip() or _url_of(op, webhook), given)
    if given.url.strip():
        webhook.is_gone = False
        webhook.failure = None
    hidden: dict[str, SecretChange] = {"url": "replaced"} if given.url.strip() else {}
    changed = differences.between("webhook", _label(webhook), before, _settings(webhook), hidden)
    op.changed("webhook.change", webhook.id, changed)
    return Outcome(f"Changing {_label(webhook)}")


@KIND.action("rotate-secret", "Replace the webhook's secret")
def _rotate_secret(op: Operation, given: ById) -> Outcome:
    """Sign with a new secret from now on."""
    webhook = _require(op.db, given.id)
    _new_secret(op, webhook)
    op.changed("webhook.secret", webhook.id, differences.of_secret("webhook", _label(webhook), "secret"))
    return Outcome("Replacing the secret signs every message with the new one, and", advice=_SECRET_ADVICE)


@KIND.action_on(ById, "remove", "Remove the webhook", "Removing {} drops its unsent messages, and")
def remove(op: Operation, webhook_id: str) -> str:
    webhook = _require(op.db, webhook_id)
    op.db.delete(webhook)
    removed = differences.between("webhook", _label(webhook), _settings(webhook), None)
    op.changed("webhook.remove", webhook.id, removed, origin=webhook.origin)
    return _label(webhook)


@KIND.action_on(ById, "test", "Send a test", "Queueing a test message", previewed=False)
def send_test(op: Operation, webhook_id: str) -> None:
    """Queue a test message, which a running server sends."""
    webhook = _require(op.db, webhook_id)
    webhook.is_gone = False
    events.notify(op.db, "test", "A test from authsrv.", webhook.id)
    op.audit("webhook.test", webhook.id)
    op.notes.append("The test is sent within a few seconds. `authsrv webhook list` shows if it fails.")


def _require(db: Session, webhook_id: str) -> Webhook:
    webhook = db.get(Webhook, webhook_id.strip())
    if webhook is None:
        raise NotFoundError(f"there is no webhook {webhook_id!r}")
    return webhook
