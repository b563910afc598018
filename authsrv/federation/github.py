"""Signing in at GitHub, which is plain OAuth: its API says who the user is."""

from typing import Any

from authsrv import clock
from authsrv.core.db.models import Provider
from authsrv.core.instance import Instance
from authsrv.core.outbound import oauth_client
from authsrv.core.redirect_state import Ticket
from authsrv.federation import profile
from authsrv.federation.profile import Profile, site
from authsrv.protocol import redirects
from authsrv.protocol.params import Params

_PER_PAGE, _MAX_PAGES = 100, 20


async def authorization_url(instance: Instance, provider: Provider, ticket: Ticket, *, again: bool, hint: str) -> str:
    params = {
        "client_id": provider.client_id,
        "redirect_uri": profile.redirect_uri(instance.settings.issuer, provider.name),
        "scope": " ".join(provider.scopes),
        "state": ticket.state,
        "allow_signup": "false",
    }
    params |= ({"prompt": "select_account"} if again else {}) | ({"login": hint} if hint else {})
    return redirects.with_params(f"{provider.issuer}/login/oauth/authorize", params | ticket.pkce)


async def identify(instance: Instance, provider: Provider, ticket: Ticket, returned: Params) -> Profile:
    there = site(provider)
    reply = await instance.oauth_client.token(
        there,
        f"{provider.issuer}/login/oauth/access_token",
        oauth_client.Registration(provider.client_id, profile.client_secret(instance, provider), by_basic=False),
        code=returned.require("code"),
        redirect_uri=profile.redirect_uri(instance.settings.issuer, provider.name),
        code_verifier=ticket.verifier,
    )
    token = oauth_client.access_token(there, reply)

    async def listed(path: str) -> list[Any]:
        items: list[Any] = []
        for page in range(1, _MAX_PAGES + 1):
            url = f"{provider.api_url}{path}?per_page={_PER_PAGE}&page={page}"
            items += await instance.oauth_client.json(there, url, list, token=token)
            if len(items) < page * _PER_PAGE:
                break
        return items

    user = await instance.oauth_client.json(there, f"{provider.api_url}/user", token=token)
    try:
        # The address on the profile is absent when it is private, and does not say whether it is verified.
        verified = [one for one in await listed("/user/emails") if one["verified"] is True]
        emails = [one["email"] for one in sorted(verified, key=lambda one: not one["primary"])]
        domains = [profile.domain_of(email) for email in emails]
        groups = [one["login"] for one in await listed("/user/orgs")]
        groups += [f"{one['organization']['login']}/{one['slug']}" for one in await listed("/user/teams")]
        at_work = [email for email in emails if profile.domain_of(email) in provider.join_domains]
        return Profile(
            subject=f"{user['id']:d}",  # A login can be given up, and taken by someone else.
            username=str(user["login"]),
            email=next(iter(at_work + emails), None),
            domains=list(dict.fromkeys(domains)),
            groups=[profile.group_name("github", name) for name in groups],
            signed_in_at=clock.now(),
            claims={"id": user["id"], "login": user["login"], "verified_emails": emails, "groups": groups},
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise there.wrong(f"its API's answer has an unknown shape: {error!r}") from None
