"""What each legacy session has asked one child to tell it. The child sees them all as one session."""

import re
from itertools import islice
from urllib.parse import unquote

from cachetools import LRUCache

from authsrv.protocol.mcp.message import Message
from authsrv.proxy.eras import LOG_LEVELS

_MAX_SESSIONS = 1000
_MAX_SUBSCRIBED = 2**20
"""In characters of URIs. No session ever ends, so past this the least recently active one loses its subscriptions."""
_PARENT_ENDS = re.compile("[/?#]")
_MAX_PARENTS = 100


class Sessions:
    def __init__(self) -> None:
        self._subscribed: LRUCache[str, set[str]] = LRUCache(_MAX_SUBSCRIBED, _size_of)
        self._levels: LRUCache[str, int] = LRUCache(_MAX_SESSIONS)

    def subscribe(self, session: str, uri: str) -> bool:
        """Return False if the session has too many subscriptions."""
        uris = self._subscribed.get(session, set()) | {_normalize(uri)}
        if _size_of(uris) > _MAX_SUBSCRIBED // 4:
            return False
        self._subscribed[session] = uris
        return True

    def unsubscribe(self, session: str, uri: str) -> None:
        self._subscribed[session] = self._subscribed.get(session, set()) - {_normalize(uri)}

    def has_subscriber(self, uri: str) -> bool:
        normalized = _normalize(uri)
        return any(normalized in uris for uris in list(self._subscribed.values()))

    def set_level(self, session: str, level: object) -> object:
        """Return the level to set in the child: the lowest that any session wants."""
        if level not in LOG_LEVELS:
            return level  # The child says what is wrong with it.
        self._levels[session] = LOG_LEVELS.index(level)
        return LOG_LEVELS[min(list(self._levels.values()))]

    def wants(self, session: str, notification: Message) -> bool:
        if notification.method == "notifications/resources/updated":
            updated = _normalize(str(notification.params.get("uri")))
            return not self._subscribed.get(session, set()).isdisjoint(_with_parents(updated))
        level = notification.params.get("level")
        if notification.method == "notifications/message" and level in LOG_LEVELS:
            return LOG_LEVELS.index(level) >= self._levels.get(session, 0)
        return True


def _size_of(uris: set[str]) -> int:
    return _MAX_SUBSCRIBED // _MAX_SESSIONS + sum(map(len, uris))


def _normalize(uri: str) -> str:
    """A server may report a URI as its parser writes it, and not as the client did."""
    return unquote(uri).casefold().rstrip("/")


def _with_parents(uri: str) -> list[str]:
    """MCP lets an update name something beneath the resource that was subscribed to."""
    ends = islice(_PARENT_ENDS.finditer(uri), _MAX_PARENTS)
    return [uri, *(uri[: end.start()] for end in ends)]
