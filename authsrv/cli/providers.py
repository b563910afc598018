"""authsrv provider"""

from typing import Annotated

import typer

from authsrv.cli import named, shared


def _addresses(issuer: str, name: str) -> dict[str, str]:
    from authsrv.federation.profile import logout_uri, redirect_uri

    return {"redirect_uri": redirect_uri(issuer, name), "backchannel_logout_uri": logout_uri(issuer, name)}


def describe(
    context: typer.Context,
    name: str,
    preset: Annotated[
        str | None, typer.Option(help="oidc, google, entra, okta, keycloak or github; by default, the name.")
    ] = None,
    issuer: Annotated[str | None, typer.Option(help="Its URL, an Entra tenant id or an Okta host.")] = None,
    client_id: Annotated[str | None, typer.Option(help="Of the app that you registered there.")] = None,
    secret_stdin: named.SecretStdin = False,
    label: Annotated[str | None, typer.Option(help="For the button on the sign-in page.")] = None,
    join_domains: Annotated[
        list[str] | None, typer.Option("--join-domain", help="Admit verified addresses there.")
    ] = None,
    join_groups: Annotated[
        list[str] | None, typer.Option("--join-group", help="Admit this group, ORG or ORG/TEAM.")
    ] = None,
    join_everyone: Annotated[bool | None, typer.Option(help="Admit everyone who can sign in there.")] = None,
    group_map: Annotated[list[str] | None, typer.Option("--map", metavar="THEIRS=OURS", help="Map a group.")] = None,
    admin_groups: Annotated[list[str] | None, typer.Option("--admin-group", help="Its members are admins.")] = None,
    max_age: Annotated[str | None, typer.Option(help="How long a sign-in there counts; 7d by default.")] = None,
    trust_mfa: Annotated[bool | None, typer.Option(help="Accept its second factor as ours.")] = None,
    vouch_clients: Annotated[
        list[str] | None, typer.Option("--vouch-client", help="Accept its ID-JAGs for this client id.")
    ] = None,
    vouch_resources: Annotated[
        list[str] | None, typer.Option("--vouch-resource", help="And for this resource.")
    ] = None,
    groups_claim: Annotated[str | None, typer.Option(help="The claim that lists groups.")] = None,
    scopes: Annotated[list[str] | None, typer.Option("--scope", help="In place of the preset's.")] = None,
    api_url: Annotated[str | None, typer.Option(help="For GitHub Enterprise or a national Microsoft cloud.")] = None,
    allow_private: named.AllowPrivate = None,
    dry_run: shared.DryRun = False,
    json: shared.Json = False,
) -> None:
    parsed = {"group_map": named.pairs("--map", group_map, last=True), "preset": preset and preset.strip().lower()}
    named.put(context, "provider", parsed, _addresses)


app = named.group("provider", "Identity providers that users sign in with.", describe)
