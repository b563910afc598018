"""authsrv status"""

from typing import Any

import typer

from authsrv.cli import shared
from authsrv.protocol import text


def status(context: typer.Context, json: shared.Json = False) -> None:
    """Show each MCP server with its health, and whatever waits for an admin."""
    from authsrv.server.manage.status import status as read_status

    with shared.instance(context) as instance, instance.database.snapshot() as db:
        found = read_status(db, instance.settings).model_dump(mode="json")
    if json:
        return shared.show(found, as_json=True)

    print(f"Issuer: {found['issuer']}\n")
    columns = ("short_name", "health", "who", "processes", "url")
    rows = ({name: server[name] for name in columns} for server in found["servers"])
    shared.show_list(rows, False, "No MCP servers yet. Add one with `authsrv resource add NAME --upstream URL`.")
    explanations = [_explain(server) for server in found["servers"] if server["health"] != "ready"]
    for paragraph in filter(None, (explanations, found["waiting"], found["warnings"])):
        print("", *(text.clean(line, 2000) for line in paragraph), sep="\n")


def _explain(server: dict[str, Any]) -> str:
    since = f" since {server['since']}" if server["since"] else ""
    return f"{server['short_name']}: {server['health']}{since}. {server['why']}"
