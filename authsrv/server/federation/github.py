"""Signing in with GitHub. It has no OpenID Connect, so we use plain OAuth and ask its API who the user is."""

from typing import Any

from authsrv import clock
from authsrv.outbound import oauth_client
from authsrv.protocol.oauth.params import Params
from authsrv.server.core.db.models import Provider
from authsrv.server.core.instance import Instance
from authsrv.server.core.redirect_state import RequestSecrets
from authsrv.server.federation import profile
from authsrv.server.federation.profile import Profile, Prompt
from authsrv.server.federation.remote import remote_server

_PER_PAGE = 100
_MAX_PAGES = 20


async def authorization_url(
    instance: Instance, provider: Provider, ticket: RequestSecrets, *, prompt: Prompt, login_hint: str
) -> str:
    params = {"scope": " ".join(provider.scopes), "allow_signup": "false"}
    if prompt:
        params["prompt"] = "select_account"
    if login_hint:
        params["login"] = login_hint
    flow = profile.code_flow(instance, provider, ticket)
    return flow.authorization_url(f"{provider.issuer}/login/oauth/authorize", params)


async def identify(instance: Instance, provider: Provider, ticket: RequestSecrets, callback: Params) -> Profile:
    """Exchange the code for an access token, and read the user's profile from GitHub's API."""
    remote = remote_server(provider)
    reply = await instance.oauth_client.token(
        remote,
        f"{provider.issuer}/login/oauth/access_token",
        oauth_client.Registration(provider.client_id, profile.client_secret(instance, provider), by_basic=False),
        **profile.code_flow(instance, provider, ticket).token_request(callback),
    )
    token = oauth_client.access_token(remote, reply)
    user = await instance.oauth_client.json(remote, f"{provider.api_url}/user", token=token)
    try:
        emails = await _verified_emails(instance, provider, token)
        domains = [profile.domain_of(email) for email in emails]
        groups = await _organizations_and_teams(instance, provider, token)
        subject = f"{user['id']:d}"  # Not the login, which can be given up and taken by someone else.
        claims = {"id": user["id"], "login": user["login"], "verified_emails": emails, "groups": groups}
        ignored: list[str] = []
        return Profile(
            subject=subject,
            external_id=subject,
            display_name=str(user.get("name") or ""),
            username=str(user["login"]),
            email=profile.usable_email(_preferred_email(provider, emails)),
            domains=list(dict.fromkeys(domains)),
            groups=[profile.group_name("github", name) for name in groups],
            signed_in_at=clock.now(),
            passed_claims=profile.claims_to_pass(provider, claims, ignored),
            ignored=ignored,
            claims=claims,
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise remote.bad_response(f"its API's answer has an unknown shape: {error!r}") from None


async def _verified_emails(instance: Instance, provider: Provider, token: str) -> list[str]:
    """Return the user's verified addresses, with the primary one first."""
    # The address in /user is absent when it is private, and does not say whether it is verified.
    entries = await _fetch_all_pages(instance, provider, token, "/user/emails")
    verified = [entry for entry in entries if entry["verified"] is True]
    verified.sort(key=lambda entry: not entry["primary"])
    return [entry["email"] for entry in verified]


def _preferred_email(provider: Provider, emails: list[str]) -> str | None:
    """Choose the first address at a domain that may join, or else the first of all."""
    for email in emails:
        if profile.domain_of(email) in provider.join_domains:
            return email
    return emails[0] if emails else None


async def _organizations_and_teams(instance: Instance, provider: Provider, token: str) -> list[str]:
    """Return the user's groups: each organization's login, and each team as "organization/team"."""
    organizations = await _fetch_all_pages(instance, provider, token, "/user/orgs")
    groups = [organization["login"] for organization in organizations]
    teams = await _fetch_all_pages(instance, provider, token, "/user/teams")
    groups += [f"{team['organization']['login']}/{team['slug']}" for team in teams]
    return groups


async def _fetch_all_pages(instance: Instance, provider: Provider, token: str, path: str) -> list[Any]:
    items: list[Any] = []
    for page in range(1, _MAX_PAGES + 1):
        url = f"{provider.api_url}{path}?per_page={_PER_PAGE}&page={page}"
        items += await instance.oauth_client.json(remote_server(provider), url, list, token=token)
        if len(items) < page * _PER_PAGE:
            break
    return items
