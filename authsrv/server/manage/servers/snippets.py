"""Text to copy: how to guard a resource, and how to connect each client to it. Nothing here is ever run for anyone."""

import base64
import json
import shlex
from collections.abc import Collection, Iterable
from urllib.parse import quote, urlencode

from pydantic import BaseModel

from authsrv.protocol import urls
from authsrv.protocol.mcp import anonymous
from authsrv.server.core.db.models import Resource

PORTAL_NAME = "authsrv"
"""What clients are told to call the portal. They put it before each tool's name, so it is short."""


class Snippet(BaseModel):
    title: str
    where: str
    text: str
    install_link: str | None = None


def to_guard(issuer: str, resource: Resource) -> list[Snippet]:
    # A scope that needs a group is not demanded of every request, which would shut everyone else out.
    base = _without(resource.default_scopes or list(resource.scopes)[:1], resource.scope_groups)
    tools = {f"NAME_OF_TOOL_{number}": name for number, name in enumerate(_without(resource.scopes, base), 1)}
    needs_by_tool = json.dumps({tool: [name] for tool, name in tools.items()})
    url = urls.parse(resource.url)
    code = f"""import os

from authsrv.guard import Guard

app = Guard(
    mcp_app,  # Your ASGI app.
    issuer={json.dumps(issuer)},
    resource={json.dumps(resource.url)},
    scopes={json.dumps(base)},  # Every request needs these.
    tools={needs_by_tool},  # The tools that need more.
    secret=os.environ.get("AUTHSRV_RESOURCE_SECRET"),
)"""
    command = ["authsrv", "proxy", "http://127.0.0.1:3000/mcp", "--issuer", issuer, "--resource", resource.url]
    command += ["--port", str(url.port if url.is_loopback else 8000), *(f"--scope={name}" for name in base)]
    command += [f"--tool={tool}={name}" for tool, name in tools.items()]
    advice = " Put the resource's secret in AUTHSRV_RESOURCE_SECRET."
    if tools:
        advice += f" Not enforced until you put your tools' names in: {', '.join(tools.values())}."
    return [
        Snippet(title="In Python", where=f"Wrap your MCP server's app.{advice}", text=code),
        Snippet(title="In any language", where=f"Put your server's own URL first.{advice}", text=shlex.join(command)),
    ]


def _without(names: Iterable[str], left_out: Collection[str]) -> list[str]:
    return [name for name in names if name not in left_out]


def to_connect(resource: Resource) -> list[Snippet]:
    url = resource.url
    name = resource.short_name or PORTAL_NAME  # It is safe in a shell, and cannot be read as an option.
    # For the clients that cannot sign in once they have connected.
    at_once = anonymous.sign_in_url(url) if resource.public_tools else url
    # Each link opens the client's own dialog, which shows the URL and asks. None holds a command (SEP-1024).
    cursor_config = base64.b64encode(json.dumps({"url": url}).encode()).decode()
    cursor_link = f"cursor://anysphere.cursor-deeplink/mcp/install?{urlencode({'name': name, 'config': cursor_config})}"
    vscode_link = "vscode:mcp/install?" + quote(json.dumps({"name": name, "type": "http", "url": url}), safe="")

    def command(title: str, then: str, *arguments: str) -> Snippet:
        return Snippet(title=title, where=f"Run this in a POSIX shell, {then}", text=shlex.join(arguments))

    def file(title: str, path: str, content: object, link: str | None = None) -> Snippet:
        return Snippet(title=title, where=f"Add this to {path}.", text=json.dumps(content, indent=2), install_link=link)

    for_user = ("--transport", "http", "--scope", "user")  # Both would otherwise add it to one project only.
    reach = " They connect from their makers' servers, so it and this server need public URLs."
    return [
        command("Claude Code", "then /mcp to sign in.", "claude", "mcp", "add", *for_user, name, at_once),
        command("Codex", f"then codex mcp login {name}.", "codex", "mcp", "add", name, "--url", at_once),
        file("Cursor", "~/.cursor/mcp.json", {"mcpServers": {name: {"url": url}}}, cursor_link),
        file("VS Code", ".vscode/mcp.json", {"servers": {name: {"type": "http", "url": url}}}, vscode_link),
        file("Zed", "Zed's settings.json", {"context_servers": {name: {"url": at_once}}}),
        command("Gemini CLI", f"then /mcp auth {name}.", "gemini", "mcp", "add", *for_user, name, at_once),
        Snippet(title="Claude and ChatGPT on the web", where=f"Add a custom connector with this URL.{reach}", text=url),
    ]
