"""A notification as each chat service takes it. Its text may hold a stranger's words, which must stay plain text.

The only link in a message is our own, from `url` in its data.
"""

import html
import json

from authsrv.protocol import jsontext, text, urls

_FORMATS_BY_DOMAIN = {
    "hooks.slack.com": "slack",
    "hooks.slack-gov.com": "slack",
    "discord.com": "discord",
    "discordapp.com": "discord",
    "chat.googleapis.com": "google-chat",
    "logic.azure.com": "workflow",
    "api.powerplatform.com": "workflow",
    "webhook.office.com": "teams",
}
_MAX_LENGTH = 1500  # Discord refuses more than 2,000 characters, and the link needs some.


def body_for(chosen_format: str, url: str, own_body: str) -> str:
    """Convert our own JSON body."""
    own = json.loads(own_body)
    link = own["data"].get("url", "")
    summary = text.clean(html.unescape(own["text"]).removesuffix(link), _MAX_LENGTH)
    as_markdown = f"{_as_code(summary)} {link}".strip()
    match chosen_format or _format_by_url(urls.parse(url)):
        case "slack":  # With blocks, Slack shows `text` only in a notification, and makes no link of a URL in it.
            message: object = own | {"blocks": _slack_blocks(summary, link), "unfurl_links": False}
        case "discord as slack":  # It shows `text`, as Markdown.
            message = own | {"text": as_markdown}
        case "discord":
            message = {"content": as_markdown, "allowed_mentions": {"parse": []}}
        case "google-chat" | "mattermost":
            # Google Chat refuses any member that it does not know, and Mattermost reads `type` as its own.
            message = {"text": as_markdown}
        case "teams":
            message = _adaptive_card(summary, link)
        case "workflow":  # It may post the card to Teams, which needs its own `type`, or be a flow that reads ours.
            message = own | {"event": own["type"]} | _adaptive_card(summary, link)
        case _:
            return own_body
    return jsontext.dumps(message).decode()


def _format_by_url(url: urls.Url) -> str:
    for domain, name in _FORMATS_BY_DOMAIN.items():
        if url.host == domain or url.host.endswith(f".{domain}"):
            return "discord as slack" if name == "discord" and url.path.endswith("/slack") else name
    return "json"


def _slack_blocks(summary: str, link: str) -> list[object]:
    texts = [{"type": "plain_text", "text": summary, "emoji": False}]
    if link:
        texts.append({"type": "mrkdwn", "text": f"<{link}>", "verbatim": True})
    return [{"type": "section", "text": one} for one in texts]


def _as_code(summary: str) -> str:
    """Markdown reads no link or mention in a code span. Google Chat writes both in angle brackets."""
    inert = summary.translate(str.maketrans("`<>", "'()"))
    return f"`{inert}`"


def _adaptive_card(summary: str, link: str) -> dict[str, object]:
    # Unlike a TextBlock, a TextRun is not read as Markdown.
    block = {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": summary}]}
    actions = [{"type": "Action.OpenUrl", "title": "Open", "url": link}] if link else []
    card = {"type": "AdaptiveCard", "version": "1.2", "body": [block], "actions": actions}
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return {"type": "message", "attachments": [attachment]}
