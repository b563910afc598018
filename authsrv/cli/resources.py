"""authsrv resource"""

from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from authsrv.cli import shared
from authsrv.protocol.errors import InputError

if TYPE_CHECKING:
    pass

app = shared.group("MCP servers that tokens are issued for.")


Scopes = Annotated[list[str] | None, typer.Option(metavar="NAME[=TEXT]", help="A scope, and its words at consent.")]
DefaultScopes = Annotated[list[str] | None, typer.Option(help="Ticked when a client names no scope.")]
Groups = Annotated[list[str] | None, typer.Option(help="Admit only users in one of these groups.")]
ScopeGroups = Annotated[list[str] | None, typer.Option(metavar="SCOPE=GROUP", help="Give a scope only to a group.")]
Algorithm = Annotated[
    Literal["ES256", "RS256"] | None, typer.Option(case_sensitive=False, help="What signs its tokens.")
]
IsDefault = Annotated[bool | None, typer.Option("--default/--no-default", help="Use it when a client names none.")]


def _given(
    scope: Scopes,
    default_scope: DefaultScopes,
    group: Groups,
    scope_group: ScopeGroups,
    default: IsDefault,
    algorithm: Algorithm,
) -> dict[str, Any]:
    limited: dict[str, list[str]] = {}
    for item in filter(None, scope_group or ()):
        name, _, groups = item.partition("=")
        if not groups.strip():
            raise InputError(f"write --scope-group as SCOPE=GROUP, not {item!r}")
        limited.setdefault(name, []).append(groups)
    given = {
        "scopes": scope and dict(item.partition("=")[::2] for item in scope if item),
        "default_scopes": default_scope,
        "groups": group,
        "scope_groups": scope_group and limited,
        "is_default": default,
        "algorithm": algorithm,
    }
    return {name: value for name, value in given.items() if value is not None}


@app.command()
def add(
    context: typer.Context,
    url: str,
    scope: Scopes = None,
    default_scope: DefaultScopes = None,
    group: Groups = None,
    scope_group: ScopeGroups = None,
    default: IsDefault = None,
    algorithm: Algorithm = None,
    json: shared.Json = False,
) -> None:
    """Register an MCP server by the URL that clients connect to."""
    from authsrv.manage import resources, views

    wanted = resources.NewResource(url, **_given(scope, default_scope, group, scope_group, default, algorithm))
    with shared.transaction(context) as db:
        resource, secret = resources.add(db, shared.ACTOR, wanted)
    shared.show(
        views.ResourceView.model_validate(resource).model_dump(mode="json") | {"secret": secret},
        json,
        "The secret is shown once. The guard works without it.",
    )


@app.command("set")
def set_(
    context: typer.Context,
    url: str,
    scope: Scopes = None,
    default_scope: DefaultScopes = None,
    group: Groups = None,
    scope_group: ScopeGroups = None,
    default: IsDefault = None,
    algorithm: Algorithm = None,
    dry_run: shared.DryRun = False,
    json: shared.Json = False,
) -> None:
    """Change a resource. Each option that is given replaces its whole list; '' empties it."""
    from authsrv.manage import resources

    with shared.transaction(context, dry_run) as db:
        effect = resources.change(
            db, shared.ACTOR, url, **_given(scope, default_scope, group, scope_group, default, algorithm)
        )
    shared.show_effect("Changing the resource", effect, dry_run, json)


@app.command("list")
def list_(context: typer.Context, json: shared.Json = False) -> None:
    """List resources."""
    shared.show_listing(context, "resources", json, "No resources yet. Add one with `authsrv resource add URL`.")


@app.command()
def remove(context: typer.Context, url: str, dry_run: shared.DryRun = False, json: shared.Json = False) -> None:
    """Remove a resource, and end its grants."""
    from authsrv.manage import resources

    with shared.transaction(context, dry_run) as db:
        effect = resources.remove(db, shared.ACTOR, url)
    shared.show_effect("Removing the resource", effect, dry_run, json)
