"""What is known of an MCP server's tools, and how that changes when one is seen in a `tools/list` result.

The guard and authsrv both use `after_sighting`, so the guard acts at once as authsrv will when it gets the report.
"""

import json
import re
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec.structs import replace

from authsrv.protocol import secret
from authsrv.protocol.jsonrpc import fold, object_at

ToolClass = Literal["read", "write", "destructive"]
CLASSES: tuple[ToolClass, ...] = get_args(ToolClass)
"""From the loosest to the strictest."""

MAX_TOOLS = 2000
"""For one resource. Any further tool counts as never seen."""
MAX_NAME = 200
MAX_DEFINITION = 32 * 1024
"""The characters of a definition that are kept to be shown. Its digest covers all of it."""
MAX_SIGHTINGS = 50
"""In one report."""
MAX_PAGES = 3
"""For one tool."""
FIRST_LIST_WITHIN = 300
"""The pages of a resource's first list must all come within this many seconds."""
# Other members, such as `icons` and `execution`, come and go with the client's protocol version.
_PINNED_MEMBERS = ("title", "description", "annotations", "inputSchema", "outputSchema")
_FOLDED_PINNED_MEMBERS = frozenset(map(fold, _PINNED_MEMBERS))
_MAX_PARSED_MEMBER = 256 * 1024
_PAGE = r"^ui://[!-~]{1,500}\Z"
_Page = Annotated[str, msgspec.Meta(pattern=_PAGE)]


class KnownTool(msgspec.Struct, frozen=True):
    tool_class: ToolClass
    hinted: ToolClass
    """The class that its annotations last claimed."""
    digest: str
    """Of the definition that was last seen."""
    held: bool = False
    """It is hidden and refused until an admin accepts that definition."""
    pages: tuple[str, ...] = ()
    """The `ui://` URIs of its MCP App."""


class Sighting(msgspec.Struct, frozen=True):
    """A tool's definition, as a guard saw it."""

    name: Annotated[str, msgspec.Meta(max_length=MAX_NAME)]
    hinted: ToolClass
    digest: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_-]{43}\Z")]
    definition: Annotated[str, msgspec.Meta(max_length=MAX_DEFINITION, pattern=r"^[ -~]*\Z")]
    """JSON in ASCII, which may be cut short."""
    in_first_list: bool
    pages: Annotated[tuple[_Page, ...], msgspec.Meta(max_length=MAX_PAGES)] = ()


class ToolReport(msgspec.Struct):
    """What a guard sends to /tools."""

    enforces: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{0,24}\Z")]
    """The version of the rulebook that it has."""
    sightings: Annotated[list[Sighting], msgspec.Meta(max_length=MAX_SIGHTINGS)]
    judges_every_request: bool = False
    """A guard that does not send this judges only tools."""


def stricter(first: ToolClass, second: ToolClass) -> ToolClass:
    return max(first, second, key=CLASSES.index)


def is_usable_name(name: str) -> bool:
    """Only a tool whose name an admin can read and type is learned. Any other counts as never seen."""
    return 0 < len(name) <= MAX_NAME and name.isprintable() and name == name.strip()


def hinted_class(tool: dict[str, Any]) -> ToolClass:
    """MCP's schema: `readOnlyHint` defaults to false. `destructiveHint` counts only then, and defaults to true."""
    annotations = object_at(tool, "annotations")
    if annotations.get("readOnlyHint") is True:
        return "read"
    if annotations.get("destructiveHint") is False:
        return "write"
    return "destructive"


def sighting_of(name: str, entries: list[dict[str, Any]], *, in_first_list: bool) -> Sighting:
    """`entries` are all that one list has under this name. A client may use any of them, so all are pinned."""
    definitions = [_pinned_members(entry) for entry in entries]
    definition = definitions[0] if len(definitions) == 1 else f"[{','.join(definitions)}]"
    hinted = max(map(hinted_class, entries), key=CLASSES.index)
    pages = _pages(entries[0])
    return Sighting(name, hinted, secret.digest(definition), definition[:MAX_DEFINITION], in_first_list, pages)


def _pages(tool: dict[str, Any]) -> tuple[str, ...]:
    """As MCP Apps (SEP-1865) name a tool's page, as their draft did, and as ChatGPT's apps do."""
    meta = object_at(tool, "_meta")
    named = (object_at(meta, "ui").get("resourceUri"), meta.get("ui/resourceUri"), meta.get("openai/outputTemplate"))
    return tuple(sorted({uri for uri in named if isinstance(uri, str) and re.match(_PAGE, uri)}))


def _pinned_members(tool: dict[str, Any]) -> str:
    """Canonical JSON, with the description ahead of the schemas so that it is the last to be cut off."""
    # Clients in Go and .NET would take "Description" for the description.
    lookalikes = [key for key in tool.keys() - _PINNED_MEMBERS if fold(key) in _FOLDED_PINNED_MEMBERS]
    members = []
    for key in (*_PINNED_MEMBERS, *sorted(lookalikes)):
        if tool.get(key) is not None:
            value = json.dumps(tool[key], sort_keys=True, separators=(",", ":"), default=_unparsed_member)
            members.append(f"{json.dumps(key)}:{value}")
    return "{" + ",".join(members) + "}"


def _unparsed_member(raw: msgspec.Raw) -> object:
    """The guard leaves decimal numbers unparsed, and the long members of a large reply."""
    if len(raw) > _MAX_PARSED_MEMBER:
        return bytes(raw).decode(errors="backslashreplace")
    return json.loads(bytes(raw))


def after_sighting(known: KnownTool | None, sighting: Sighting, *, reviews_changes: bool) -> KnownTool:
    """Hints are the server's own word. They are believed in a resource's first list, and whenever they get stricter."""
    if known is None and sighting.in_first_list:
        return KnownTool(sighting.hinted, sighting.hinted, sighting.digest, pages=sighting.pages)
    if known is None:
        return KnownTool("destructive", sighting.hinted, sighting.digest, reviews_changes, sighting.pages)
    if known.digest == sighting.digest:
        return _with_pages(known, sighting.pages)
    tool_class = known.tool_class
    hints_got_stricter = CLASSES.index(sighting.hinted) > CLASSES.index(known.hinted)
    if hints_got_stricter:
        tool_class = stricter(tool_class, sighting.hinted)
    return KnownTool(tool_class, sighting.hinted, sighting.digest, reviews_changes, sighting.pages or known.pages)


def _with_pages(known: KnownTool, pages: tuple[str, ...]) -> KnownTool:
    """A list without pages takes none away: servers leave them out for a client that cannot show them."""
    return replace(known, pages=pages) if pages and pages != known.pages else known
