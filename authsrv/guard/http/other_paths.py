"""With other_paths="pass": which paths may lead to the MCP app, and so need a token.

Routers differ in what they take a path to mean, so every likely reading counts.
"""

import re
from urllib.parse import unquote

from starlette.types import Message, Scope, Send

from authsrv.guard import context
from authsrv.guard.issuer.link import IssuerLink
from authsrv.guard.log import log
from authsrv.protocol import text

_SEPARATOR = re.compile(r"[/\\]")
# A router may drop a segment's ;parameters, or stop at a decoded ? or #. In Python, $ matches before a final newline.
_IGNORED_END = re.compile(r"[;?#\x00-\x1f].*", re.DOTALL)

Segments = tuple[str, ...]


class OtherPaths:
    def __init__(self, resource_path: str) -> None:
        self._resource_path = resource_path
        self._resource = _segments(resource_path)
        # A reverse proxy may remove a prefix and not say so, and /team/mcp then arrives as /mcp.
        self._without_prefix = {self._resource[start:] for start in range(1, len(self._resource))}
        self._has_warned = False

    def may_lead_to_resource(self, scope: Scope, app: object) -> bool:
        """Whether `app` may route the request to the resource, or to something beneath it."""
        if scope["path"] == self._resource_path:
            return True
        readings = _readings(scope, app)
        if any("." in reading or ".." in reading or _starts_with(reading, self._resource) for reading in readings):
            return True
        matched = readings & self._without_prefix
        return bool(matched) and not matched <= _other_guards_resources(scope, app)

    def watch_for_mcp(self, scope: Scope, app: object, send: Send) -> Send:
        """Wrap `send` to log, once, that the app served an MCP request on a path that was left open."""
        if self._has_warned or not any(name.startswith(b"mcp-") for name, _ in scope["headers"]):
            return send
        guarded = _other_guards_resources(scope, app)
        if "/.well-known/" in scope["path"] or any(_starts_with(_segments(scope["path"]), path) for path in guarded):
            return send

        async def warn_and_send(message: Message) -> None:
            if message.get("status") == 202 or (message.get("status") == 200 and scope["method"] == "POST"):
                self._has_warned = True
                log.error(
                    "The app answered an MCP request at %s, which needs no token: with other_paths='pass', only %s "
                    "does. If that is your MCP server, it is open to all. Serve it at the resource's own path.",
                    text.clean(scope["path"]),
                    self._resource_path,
                )
            await send(message)

        return warn_and_send


def _readings(scope: Scope, app: object) -> set[Segments]:
    """The path as it was sent, and without each prefix that the app removes before it routes."""
    path = scope["path"]
    sent = _segments(path)
    # FastAPI puts its own root_path into the scope only once it is called.
    root_paths = [scope.get("root_path"), *(getattr(inner, "root_path", None) for inner in _wrapped_apps(app))]
    readings = {sent}
    for root_path in root_paths:
        if root_path and isinstance(root_path, str):
            root = _segments(root_path)
            if _starts_with(sent, root):
                readings.add(sent[len(root) :])
            # Starlette 0.38 reads it as a regular expression, so that /v1.0 is also removed from /v1x0/mcp.
            readings.add(_segments(path[len(root_path) :]))
    return readings


def _other_guards_resources(scope: Scope, app: object) -> set[Segments]:
    """The resource paths of the guards that this one wraps, and of an outer guard that admitted the request."""
    links = [getattr(inner, "link", None) for inner in _wrapped_apps(app)]
    if scope.get(context.SCOPE_KEY):
        links.append(scope[context.SCOPE_KEY]._checked_by)
    return {_segments(link.options.resource_path) for link in links if isinstance(link, IssuerLink)}


def _wrapped_apps(app: object) -> list[object]:
    """`app`, and all that it wraps. By convention, ASGI middleware keeps what it wraps as `.app`."""
    found: list[object] = []
    while app is not None and app not in found:
        found.append(app)
        app = getattr(app, "app", None)
    return found


def _segments(path: str) -> Segments:
    decoded = unquote(unquote(path)).casefold()
    segments = (_IGNORED_END.sub("", segment.strip()).strip() for segment in _SEPARATOR.split(decoded))
    return tuple(filter(None, segments))


def _starts_with(segments: Segments, prefix: Segments) -> bool:
    return segments[: len(prefix)] == prefix
