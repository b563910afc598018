"""Reading the `mcpServers` JSON of Claude Desktop, Cursor and others as a list of upstreams."""

from collections.abc import Mapping
from typing import Any

from authsrv.protocol import jsontext
from authsrv.protocol.errors import InputError

# These tell a client how to behave, and mean nothing to a proxy.
_FOR_CLIENTS = ("type", "transport", "transportType", "disabled", "autoApprove", "alwaysAllow")


def parse(source: str, file_name: str) -> list[dict[str, Any]]:
    try:
        document = jsontext.load_object(source.encode())
    except InputError as error:
        hint = ". JSON allows no comments, and no comma after the last item" if "broken" in str(error) else ""
        raise InputError(f"{file_name}: {error}{hint}") from None
    servers = document.get("mcpServers") or document.get("servers")  # VS Code uses the second.
    if not isinstance(servers, dict) or not servers:
        raise InputError(f'{file_name} needs "mcpServers", with at least one server in it')
    upstreams = []
    for name, entry in servers.items():
        if not isinstance(entry, dict):
            raise InputError(f'{name}: a server must be an object with a "command" or a "url"')
        if not entry.get("disabled"):
            upstreams.append(_as_upstream(name, entry))
    if not upstreams:
        raise InputError(f"{file_name}: every server is disabled")
    return upstreams


def _as_upstream(name: str, entry: Mapping[str, Any]) -> dict[str, Any]:
    if "sse" in (entry.get("type"), entry.get("transport"), entry.get("transportType")):
        raise InputError(f"{name}: the old HTTP+SSE transport is not carried; give its Streamable HTTP URL")
    if entry.get("headers"):
        raise InputError(f'{name}: put its key into a variable, and give "credential_env" in place of "headers"')
    options = {
        key: value for key, value in entry.items() if key not in (*_FOR_CLIENTS, "headers") and value is not None
    }
    if "url" in options:  # Most likely it is somebody else's server, which should not learn who our users are.
        options.setdefault("identity_headers", False)
    return {"name": name} | options
