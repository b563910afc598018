"""Text to copy: how to guard a resource, and how to connect each client to it. Nothing here is ever run for anyone."""

import json
import re
import shlex

from pydantic import BaseModel

from authsrv.core.db.models import Resource
from authsrv.protocol import urls


class Snippet(BaseModel):
    title: str
    where: str
    text: str


def to_guard(issuer: str, resource: Resource) -> list[Snippet]:
    base = resource.default_scopes or list(resource.scopes)[:1]
    url = urls.parse(resource.url)
    code = f"""import os

from authsrv.guard import Guard

app = Guard(
    mcp_app,  # Your ASGI app.
    issuer={json.dumps(issuer)},
    resource={json.dumps(resource.url)},
    scopes={json.dumps(base)},
    secret=os.environ.get("AUTHSRV_RESOURCE_SECRET"),
)"""
    command = ["authsrv", "proxy", "http://127.0.0.1:3000/mcp", "--issuer", issuer, "--resource", resource.url]
    command += ["--port", str(url.port if url.is_loopback else 8000), *(f"--scope={name}" for name in base)]
    return [
        Snippet(title="In Python", where="Wrap your MCP server's app.", text=code),
        Snippet(title="In any language", where="Put your server's own URL first.", text=shlex.join(command)),
    ]


def to_connect(resource: Resource) -> list[Snippet]:
    url = resource.url
    parsed = urls.parse(url)
    words = [word for word in re.findall("[a-z][a-z0-9]*", f"{parsed.path} {parsed.host}".lower()) if word != "mcp"]
    name = next(iter(words), "server")

    def command(title: str, then: str, *arguments: str) -> Snippet:
        return Snippet(title=title, where=f"Run this in a POSIX shell, {then}", text=shlex.join(arguments))

    def file(title: str, path: str, content: object) -> Snippet:
        return Snippet(title=title, where=f"Add this to {path}.", text=json.dumps(content, indent=2))

    reach = " They connect from their makers' servers, so it and this server need public URLs."
    return [
        command("Claude Code", "then /mcp to sign in.", "claude", "mcp", "add", "--transport", "http", name, url),
        command("Codex", f"then codex mcp login {name}.", "codex", "mcp", "add", name, "--url", url),
        file("Cursor", "~/.cursor/mcp.json", {"mcpServers": {name: {"url": url}}}),
        file("VS Code", ".vscode/mcp.json", {"servers": {name: {"type": "http", "url": url}}}),
        command("Gemini CLI", f"then /mcp auth {name}.", "gemini", "mcp", "add", "--transport", "http", name, url),
        Snippet(title="Claude and ChatGPT on the web", where=f"Add a custom connector with this URL.{reach}", text=url),
    ]
