"""With other_paths="pass": which paths may lead to the MCP app, and so need a token.

Routers differ in what they take a path to mean, so every likely reading counts.
"""

import re
from collections.abc import Iterable
from urllib.parse import unquote

_SEPARATOR = re.compile(r"[/\\]")
# A router may drop a segment's ;parameters, or stop at a decoded ? or #. In Python, $ matches before a final newline.
_IGNORED_END = re.compile(r"[;?#\x00-\x1f].*", re.DOTALL)

Segments = tuple[str, ...]


def may_lead_to(resource_path: str, path: str, root_paths: Iterable[str], other_resources: Iterable[str]) -> bool:
    """Whether a request for `path` may reach the resource, or something beneath it.

    `root_paths` are prefixes that the app removes before it routes. `other_resources` are paths with their own guards.
    """
    sent = _segments(path)
    if "." in sent or ".." in sent:
        return True
    roots = [_segments(root_path) for root_path in root_paths if root_path]
    readings = [sent, *(sent[len(root) :] for root in roots if _starts_with(sent, root))]
    resource = _segments(resource_path)
    if any(_starts_with(reading, resource) for reading in readings):
        return True
    # A reverse proxy may remove a prefix and not say so, and /team/mcp then arrives as /mcp.
    tails = [resource[start:] for start in range(1, len(resource))]
    matched = {tail for tail in tails for reading in readings if _starts_with(reading, tail)}
    return bool(matched) and not matched <= set(map(_segments, other_resources))


def _segments(path: str) -> Segments:
    decoded = unquote(unquote(path)).casefold()
    segments = (_IGNORED_END.sub("", segment.strip()).strip() for segment in _SEPARATOR.split(decoded))
    return tuple(filter(None, segments))


def _starts_with(segments: Segments, prefix: Segments) -> bool:
    return segments[: len(prefix)] == prefix
