"""Reading the JSON in which MCP clients list their servers, as a list of upstreams."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import rapidjson

from authsrv.protocol import text
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp.jsonrpc import object_at

# Of Claude, Cursor and most others; of VS Code's mcp.json and its settings; and of Zed.
_PLACES = (("mcpServers",), ("servers",), ("mcp", "servers"), ("context_servers",))
_URL_KEYS = ("url", "serverUrl", "httpUrl")  # Windsurf has the second, and Gemini CLI the third.
_TRANSPORT_KEYS = ("type", "transport", "transportType")
# These tell a client how to behave, or are remarks. They restrict nothing.
_FOR_CLIENTS = re.compile(
    r"type|transport(Type)?|(dis|en)abled|autoApprove|alwaysAllow|trust|gallery|version|dev|watchPaths|source|icon|"
    r"o?auth|[$_]?comment|//"
)
_LISTS_OF_BARRED_TOOLS = ("disabledTools", "excludeTools")
_LISTS_OF_ONLY_TOOLS = ("includeTools", "enabledTools", "allowedTools", "tools")
_NOT_HONOURED = {
    "envFile": 'give its variables in "env", where ${NAME} passes on one of authsrv\'s own',
    "headersHelper": 'give "headers", where ${NAME} stands for a variable of authsrv\'s',
    "sandboxEnabled": "authsrv confines a command's files, but not its network; if that is enough, remove it",
}
_BARE_VARIABLE = re.compile(r"\$([A-Z_][A-Z0-9_]*)")


def parse(source: str, file_name: str) -> list[dict[str, Any]]:
    """The result is empty if no server is listed, or every one is disabled."""
    document = _load(source, file_name)
    upstreams = []
    for name, entry in _servers_in(document, file_name).items():
        if not isinstance(entry, dict):
            raise InputError(f'{name}: a server must be an object with a "command" or a "url"')
        if not _is_disabled(name, entry, document):
            upstreams.append(_as_upstream(name, entry))
    return upstreams


class _Decoder(rapidjson.Decoder):
    """It refuses a repeated key. The usual reading keeps the last, and would drop a server or a restriction."""

    def start_object(self) -> list[tuple[str, Any]]:
        return []

    def end_object(self, pairs: Any) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise ValueError(f'Duplicate key "{key}"')
        return dict(pairs)


def _load(source: str, file_name: str) -> dict[str, Any]:
    """Editors allow comments, and a comma after the last item."""
    try:
        document = _Decoder(parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS)(source)
    except RecursionError:
        raise InputError(f"{file_name}: the JSON is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"{file_name}: the JSON is broken: {text.clean(_with_line(str(error), source))}") from None
    if not isinstance(document, dict):
        raise InputError(f"{file_name}: the JSON is not an object")
    return document


def _with_line(message: str, source: str) -> str:
    """rapidjson gives the place as a count of bytes."""
    place = re.match(r"Parse error at offset (\d+)", message)
    if place is None:
        return message
    line = source.encode()[: int(place[1])].count(b"\n") + 1
    return f"line {line}{message[place.end() :]}"


def _servers_in(document: dict[str, Any], file_name: str) -> dict[str, Any]:
    found = [object_at(document, *place) for place in _PLACES if place[-1] in object_at(document, *place[:-1])]
    if found:
        return next(filter(None, found), {})
    entries = list(document.values())
    if entries and all(isinstance(entry, dict) and entry.keys() & {"command", *_URL_KEYS} for entry in entries):
        return document
    raise InputError(f'{file_name} needs "mcpServers", with at least one server in it')


def _is_disabled(name: str, entry: Mapping[str, Any], document: Mapping[str, Any]) -> bool:
    """Gemini CLI also lists the allowed and the excluded servers at the top."""
    at_top = object_at(document, "mcp")
    is_excluded = isinstance(at_top.get("excluded"), list) and name in at_top["excluded"]
    is_not_allowed = isinstance(at_top.get("allowed"), list) and name not in at_top["allowed"]
    return bool(entry.get("disabled")) or entry.get("enabled") not in (None, True) or is_excluded or is_not_allowed


def _as_upstream(name: str, entry: Mapping[str, Any]) -> dict[str, Any]:
    if any(entry.get(key) == "sse" for key in _TRANSPORT_KEYS):
        raise InputError(f"{name}: the old HTTP+SSE transport is not carried; give its Streamable HTTP URL")
    options: dict[str, Any] = {}
    for key, value in entry.items():
        if value is None or _FOR_CLIENTS.fullmatch(key) or _is_without_effect(name, key, value):
            continue
        option = "url" if key in _URL_KEYS else key
        if options.setdefault(option, value) != value:
            raise InputError(f"{name}: it has two different URLs")
    if isinstance(options.get("env"), dict):
        options["env"] = {variable: _with_braces(value) for variable, value in options["env"].items()}
    if "url" in options:  # Most likely it is somebody else's server, which should not learn who our users are.
        options.setdefault("identity_headers", False)
    return {"name": name} | options


def _is_without_effect(name: str, key: str, value: object) -> bool:
    """Raises InputError for a client's setting that has an effect which authsrv would not give it."""
    if key in _NOT_HONOURED and value:
        raise InputError(f"{name}: {key} is not honoured here; {_NOT_HONOURED[key]}")
    rule = "authsrv tool rule add RESOURCE TOOL --verdict"
    if key in _LISTS_OF_BARRED_TOOLS and value:
        raise InputError(f"{name}: {key} is not honoured here; remove it, and for each tool run `{rule} deny`")
    is_only_list = key in _LISTS_OF_ONLY_TOOLS and not isinstance(value, dict)  # Our own `tools` maps them to scopes.
    if is_only_list and value != ["*"]:
        raise InputError(
            f"{name}: {key} is not honoured here; remove it, run `authsrv tool default RESOURCE deny`, and for each "
            f"tool `{rule} allow`"
        )
    is_empty_table = key in ("headers", "env", "args", "settings") and not value
    return is_only_list or is_empty_table or key in (*_NOT_HONOURED, *_LISTS_OF_BARRED_TOOLS)


def _with_braces(value: object) -> object:
    """Gemini CLI names a variable as $NAME."""
    match = _BARE_VARIABLE.fullmatch(value) if isinstance(value, str) else None
    return f"${{{match[1]}}}" if match else value
