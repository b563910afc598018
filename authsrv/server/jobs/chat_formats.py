"""A notification as each chat service takes it. Its text may hold a stranger's words, which must stay plain text."""

import html
import json

from authsrv.protocol import jsontext, text, urls

_FORMATS_BY_DOMAIN = {
    "discord.com": "discord",
    "discordapp.com": "discord",
    "chat.googleapis.com": "google-chat",
    "logic.azure.com": "workflow",
    "api.powerplatform.com": "workflow",
    "webhook.office.com": "teams",
}
_MAX_LENGTH = 1900  # Discord refuses more than 2,000 characters.


def body_for(chosen_format: str, url: str, own_body: str) -> str:
    """Convert our own JSON body. Slack takes that as it is."""
    summary = text.clean(html.unescape(json.loads(own_body)["text"]), _MAX_LENGTH)
    match chosen_format or _format_by_url(urls.parse(url)):
        case "discord":
            message: object = {"content": _as_code(summary), "allowed_mentions": {"parse": []}}
        case "google-chat" | "mattermost":
            # Google Chat refuses any member that it does not know, and Mattermost reads `type` as its own.
            message = {"text": _as_code(summary)}
        case "teams":
            message = _adaptive_card(summary)
        case "workflow":  # It may post the card to Teams, or be a flow that reads our own members.
            message = _adaptive_card(summary) | json.loads(own_body)
        case _:
            return own_body
    return jsontext.dumps(message).decode()


def _format_by_url(url: urls.Url) -> str:
    if url.path.endswith("/slack"):  # Discord takes Slack's format there.
        return "slack"
    for domain, name in _FORMATS_BY_DOMAIN.items():
        if url.host == domain or url.host.endswith(f".{domain}"):
            return name
    return "json"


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
