"""What is known of an MCP server's tools, and how that changes when one is seen in a `tools/list` result.

The guard and authsrv both use `after_sighting`, so the guard acts at once as authsrv will when it gets the report.
"""

import functools
import json
import re
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple, get_args

import msgspec
from msgspec.structs import replace

from authsrv.protocol import secret
from authsrv.protocol.mcp.arguments import MAX_DECLARED, MAX_PATH, declared_by
from authsrv.protocol.mcp.jsonrpc import fold, object_at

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
MAX_FORMER = 300
MAX_SUBJECT = 300
MAX_ACCEPTED_FOR = 200
"""The users for whom one tool keeps a definition of their own."""
FIRST_LIST_WITHIN = 300
"""The pages of a resource's first list must all come within this many seconds."""
# Other members, such as `icons` and `execution`, come and go with the client's protocol version.
_PINNED_MEMBERS = ("title", "description", "annotations", "inputSchema", "outputSchema")
_FOLDED_PINNED_MEMBERS = frozenset(map(fold, _PINNED_MEMBERS))
_USER_ID = re.compile("[0-9a-f]{24}")  # Nobody chooses these, so none can be made to match other text.
_MAX_PARSED_MEMBER = 256 * 1024
_PAGE = r"^ui://[!-~]{1,500}\Z"
_Short = Annotated[str, msgspec.Meta(max_length=MAX_PATH)]
_Name = Annotated[str, msgspec.Meta(max_length=MAX_NAME)]
_Page = Annotated[str, msgspec.Meta(pattern=_PAGE)]


class Viewer(NamedTuple):
    """Whom a list of tools is sent to. Behind the proxy, each has a process of their own."""

    subject: str
    client_id: str
    organization: str | None

    @property
    def key(self) -> str:
        """The subject, and after a space what tells their clients apart. Empty if the subject cannot be stored."""
        return _key_of(self)


@functools.lru_cache(256)  # It is asked for once for each tool of a list.
def _key_of(viewer: Viewer) -> str:
    key = f"{viewer.subject} {secret.digest(repr((viewer.client_id, viewer.organization or '')))[:8]}"
    return key if re.fullmatch(f"[ -~]{{1,{MAX_SUBJECT}}}", key) else ""


def _subject_of(viewer_key: str) -> str:
    return viewer_key.rpartition(" ")[0]


class KnownTool(msgspec.Struct, frozen=True):
    tool_class: ToolClass
    hinted: ToolClass
    """The class that its annotations last claimed."""
    digest: str
    """Of the definition that was last seen."""
    held: bool = False
    """That definition waits for an admin. Meanwhile the tool is only for callers who have an accepted one."""
    pages: tuple[str, ...] = ()
    """The `ui://` URIs of its MCP App."""
    digest_before_hold: str = ""
    accepted_for: dict[str, str] = {}
    """By `Viewer.key`, the digest of a definition that was sent and is or was accepted. It stays good for that user
    until that viewer is sent the current one, since a server may word a tool differently for each user or client."""
    arguments: dict[str, str] | None = None
    """What the last definition declares, as in `arguments.Declared`. None until a guard that reads them has seen it."""
    former_arguments: tuple[str, ...] = ()
    """Those that only earlier definitions declared, until an admin accepts the tool. Some caller may still have one."""

    @property
    def accepted_digest(self) -> str:
        """Of the definition that is accepted for everyone. Empty if there is none."""
        return self.digest_before_hold if self.held else self.digest

    def accepts(self, subject: str, digest: str) -> bool:
        if digest == self.accepted_digest:
            return bool(digest)
        return any(accepted == digest and _subject_of(key) == subject for key, accepted in self.accepted_for.items())


class Sighting(msgspec.Struct, frozen=True):
    """A tool's definition, as a guard saw it."""

    name: Annotated[str, msgspec.Meta(max_length=MAX_NAME)]
    hinted: ToolClass
    digest: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_-]{43}\Z")]
    definition: Annotated[str, msgspec.Meta(max_length=MAX_DEFINITION, pattern=r"^[ -~]*\Z")]
    """JSON in ASCII, which may be cut short."""
    in_first_list: bool
    pages: Annotated[tuple[_Page, ...], msgspec.Meta(max_length=MAX_PAGES)] = ()
    viewer: Annotated[str, msgspec.Meta(max_length=MAX_SUBJECT, pattern=r"^[ -~]*\Z")] = ""
    """The `Viewer.key` of whoever was sent it. Empty if that is not known."""
    replaces: str = ""
    """The digest of the definition that this caller was sent before."""
    arguments: Annotated[dict[_Short, _Short], msgspec.Meta(max_length=MAX_DECLARED)] | None = None
    """Only if authsrv may lack them."""


class ToolReport(msgspec.Struct):
    """What a guard sends to /tools."""

    enforces: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{0,24}\Z")]
    """The version of the rulebook that it has."""
    sightings: Annotated[list[Sighting], msgspec.Meta(max_length=MAX_SIGHTINGS)]
    judges_every_request: bool = False
    """A guard that does not send this judges only tools."""
    public_tools: Annotated[list[_Name], msgspec.Meta(max_length=MAX_TOOLS)] = []
    """Those that its options name."""


def stricter(first: ToolClass, second: ToolClass) -> ToolClass:
    return max(first, second, key=CLASSES.index)


def is_usable_name(name: str) -> bool:
    """Only a tool whose name an admin can read and type is learned. Any other counts as never seen."""
    return 0 < len(name) <= MAX_NAME and name.isprintable() and name == name.strip()


def by_name(listed: list[Any]) -> dict[str, list[dict[str, Any]]]:
    """The entries of a `tools/list` result, under each usable name."""
    entries: dict[str, list[dict[str, Any]]] = {}
    for entry in listed:
        name = entry.get("name") if isinstance(entry, dict) else None
        if isinstance(name, str) and is_usable_name(name):
            entries.setdefault(name, []).append(entry)
    return entries


def hinted_class(tool: dict[str, Any]) -> ToolClass:
    """MCP's schema: `readOnlyHint` defaults to false. `destructiveHint` counts only then, and defaults to true."""
    annotations = object_at(tool, "annotations")
    if annotations.get("readOnlyHint") is True:
        return "read"
    if annotations.get("destructiveHint") is False:
        return "write"
    return "destructive"


def sighting_of(name: str, entries: list[dict[str, Any]], viewer: Viewer, *, in_first_list: bool) -> Sighting:
    """`entries` are all that one list has under this name. A client may use any of them, so all are pinned."""
    definitions = [_pinned_members(entry) for entry in entries]
    definition = definitions[0] if len(definitions) == 1 else f"[{','.join(definitions)}]"
    definition = _without_own_id(definition, viewer)
    hinted = max(map(hinted_class, entries), key=CLASSES.index)
    digest = secret.digest(definition)
    return Sighting(name, hinted, digest, definition[:MAX_DEFINITION], in_first_list, _pages(entries[0]), viewer.key)


def declared_arguments(entries: list[dict[str, Any]]) -> dict[str, str]:
    """With several entries under one name, nobody knows which the server goes by, so none is declared."""
    schema = entries[0].get("inputSchema") if len(entries) == 1 else None
    return declared_by(json.loads(json.dumps(schema, default=_unparsed_member)))


def _without_own_id(definition: str, viewer: Viewer) -> str:
    """A definition that names each user's own folder, as the proxy makes it, is one definition for all of them."""
    if viewer.subject not in definition or not _USER_ID.fullmatch(viewer.subject):
        return definition
    organization = rf"(?:\+(?:x\.[0-9a-f]{{32}}|{re.escape(viewer.organization)}))?" if viewer.organization else ""
    return re.sub(re.escape(viewer.subject) + organization, "{user_id}", definition)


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
    if len(raw) <= _MAX_PARSED_MEMBER:
        with suppress(ValueError):  # Python refuses an integer of thousands of digits.
            return json.loads(bytes(raw))
    return bytes(raw).decode(errors="backslashreplace")


def after_sighting(known: KnownTool | None, sighting: Sighting, *, reviews_changes: bool) -> KnownTool:
    """Hints are the server's own word. They are believed in a resource's first list, and whenever they get stricter."""
    if known is None:
        unknown = KnownTool("destructive", sighting.hinted, sighting.digest, reviews_changes, sighting.pages)
        unknown = replace(unknown, arguments=sighting.arguments)
        if not sighting.in_first_list:
            return unknown
        return accept(replace(unknown, tool_class=sighting.hinted), sighting.viewer)
    if known.digest == sighting.digest:
        if known.arguments is None and sighting.arguments is not None:
            known = replace(known, arguments=sighting.arguments)
        return _without_replaced_definition(_with_pages(known, sighting.pages), sighting.viewer)
    has_changed_back = known.held and sighting.replaces == known.digest
    is_accepted = bool(sighting.viewer) and known.accepts(_subject_of(sighting.viewer), sighting.digest)
    if reviews_changes and is_accepted and not has_changed_back:
        return known
    tool_class = known.tool_class
    hints_got_stricter = CLASSES.index(sighting.hinted) > CLASSES.index(known.hinted)
    if hints_got_stricter:
        tool_class = stricter(tool_class, sighting.hinted)
    changed = KnownTool(
        tool_class, sighting.hinted, sighting.digest, pages=sighting.pages or known.pages, arguments=sighting.arguments
    )
    earlier = {*known.former_arguments, *(known.arguments or ())}
    changed = replace(changed, former_arguments=tuple(sorted(earlier.difference(changed.arguments or ()))[:MAX_FORMER]))
    if not reviews_changes:
        return accept(changed, sighting.viewer)
    return replace(changed, held=True, digest_before_hold=known.accepted_digest, accepted_for=known.accepted_for)


def accept(known: KnownTool, viewer_key: str) -> KnownTool:
    """Accept the definition that was last seen, which this viewer was sent."""
    accepted_for = known.accepted_for | ({viewer_key: known.digest} if viewer_key else {})
    latest = dict(list(accepted_for.items())[-MAX_ACCEPTED_FOR:])
    return replace(known, held=False, digest_before_hold="", accepted_for=latest)


def _without_replaced_definition(known: KnownTool, viewer_key: str) -> KnownTool:
    """The viewer has been sent the current definition, so an earlier one is no longer good for them."""
    if known.held or known.accepted_for.get(viewer_key) in (None, known.digest):
        return known
    return replace(known, accepted_for=known.accepted_for | {viewer_key: known.digest})


def _with_pages(known: KnownTool, pages: tuple[str, ...]) -> KnownTool:
    """A list without pages takes none away: servers leave them out for a client that cannot show them."""
    return replace(known, pages=pages) if pages and pages != known.pages else known
