"""authsrv resource"""

from typing import Annotated, Any, Literal

import typer

from authsrv.cli import named, shared

app = shared.group("MCP servers that tokens are issued for.")


Scopes = Annotated[list[str] | None, typer.Option(metavar="NAME[=TEXT]", help="A scope, and its words at consent.")]
DefaultScopes = Annotated[list[str] | None, typer.Option(help="Ticked when a client names no scope.")]
Groups = Annotated[list[str] | None, typer.Option(help="Admit only users in one of these groups.")]
ScopeGroups = Annotated[list[str] | None, typer.Option(metavar="SCOPE=GROUP", help="Give a scope only to a group.")]
Algorithm = Annotated[
    Literal["ES256", "RS256"] | None, typer.Option(case_sensitive=False, help="What signs its tokens.")
]
IsDefault = Annotated[bool | None, typer.Option("--default/--no-default", help="Use it when a client names none.")]
SecondFactor = Annotated[bool | None, typer.Option(help="Require a passkey or second factor.")]
RequireDpop = Annotated[bool | None, typer.Option(help="Give tokens only to clients that use DPoP.")]
PersonalTokens = Annotated[bool | None, typer.Option(help="Let users make personal access tokens for it.")]
Exchanges = Annotated[
    list[str] | None, typer.Option(metavar="URL[=SCOPE]", help="It may call that resource for its users.")
]


def _exchanges(items: list[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for url, _, scope in (item.partition("=") for item in items if item):
        found.setdefault(url, []).append(scope)
    return found


def _given(options: dict[str, Any]) -> dict[str, Any]:
    given = {
        "scopes": options["scope"] and dict(item.partition("=")[::2] for item in options["scope"] if item),
        "default_scopes": options["default_scope"],
        "groups": options["group"],
        "scope_groups": options["scope_group"] and named.pairs("--scope-group", options["scope_group"]),
        "exchanges": options["exchange"] and _exchanges(options["exchange"]),
        "is_default": options["default"],
    } | {name: options[name] for name in ("algorithm", "second_factor", "require_dpop", "personal_tokens")}
    return {name: value for name, value in given.items() if value not in (None, ())}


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
    second_factor: SecondFactor = None,
    require_dpop: RequireDpop = None,
    personal_tokens: PersonalTokens = None,
    exchange: Exchanges = None,
    json: shared.Json = False,
) -> None:
    """Register an MCP server by the URL that clients connect to."""
    from authsrv.manage import resources, views

    wanted = resources.NewResource(url, **_given(context.params))
    with shared.transaction(context) as db:
        resource, secret = resources.add(db, shared.ACTOR, wanted)
    shared.show(
        views.ResourceView.model_validate(resource).model_dump(mode="json") | {"secret": secret},
        json,
        "The secret is shown once. The guard needs it only for connections, token exchange and the timeline.",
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
    second_factor: SecondFactor = None,
    require_dpop: RequireDpop = None,
    personal_tokens: PersonalTokens = None,
    exchange: Exchanges = None,
    dry_run: shared.DryRun = False,
    json: shared.Json = False,
) -> None:
    """Change a resource. Each option that is given replaces its whole list; '' empties it."""
    from authsrv.manage import resources

    with shared.transaction(context, dry_run) as db:
        effect = resources.change(db, shared.ACTOR, url, **_given(context.params))
    shared.show_effect("Changing the resource", effect, dry_run, json)


@app.command("rotate-secret")
def rotate_secret(context: typer.Context, url: str, revoke: shared.Revoke = False, json: shared.Json = False) -> None:
    """Give a resource a new secret. The old one stops at once."""
    from authsrv.manage import resources

    with shared.transaction(context) as db:
        secret, effect = resources.rotate_secret(db, shared.ACTOR, url, revoke=revoke)
    shared.show(
        {"url": url, "secret": secret},
        json,
        " ".join([f"The secret is shown once. Replacing it {effect}.", *effect.notes]),
    )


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
