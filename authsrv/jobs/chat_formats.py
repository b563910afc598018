"""A notification as each chat service takes it. Its text may hold a stranger's words, which must stay plain text."""

import html
import json

from authsrv.core.db.models import Webhook
from authsrv.protocol import jsontext, text, urls

_FORMATS_BY_DOMAIN = {
    "discord.com": "discord",
    "discordapp.com": "discord",
    "chat.googleapis.com": "google-chat",
    "logic.azure.com": "teams",
    "api.powerplatform.com": "teams",
    "webhook.office.com": "teams",
}
_MAX_LENGTH = 1900  # Discord refuses more than 2,000 characters.


def body_for(webhook: Webhook, own_body: str) -> str:
    """Convert our own JSON body. Slack takes that as it is."""
    summary = text.clean(html.unescape(json.loads(own_body)["text"]), _MAX_LENGTH)
    match webhook.format or _format_by_host(urls.parse(webhook.origin).host):
        case "discord":
            message: object = {"content": _as_code(summary), "allowed_mentions": {"parse": []}}
        case "google-chat" | "mattermost":
            # Google Chat refuses any member that it does not know, and Mattermost reads `type` as its own.
            message = {"text": _as_code(summary)}
        case "teams":
            message = _adaptive_card(summary)
        case _:
            return own_body
    return jsontext.dumps(message).decode()


def _format_by_host(host: str) -> str:
    return next((name for domain, name in _FORMATS_BY_DOMAIN.items() if f".{host}".endswith(f".{domain}")), "json")


def _as_code(summary: str) -> str:
    """Markdown reads no link or mention in a code span. Google Chat writes both in angle brackets."""
    inert = summary.translate(str.maketrans("`<>", "'()"))
    return f"`{inert}`"


def _adaptive_card(summary: str) -> dict[str, object]:
    # Unlike a TextBlock, a TextRun is not read as Markdown.
    block = {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": summary}]}
    card = {"type": "AdaptiveCard", "version": "1.2", "body": [block]}
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return {"type": "message", "attachments": [attachment]}
