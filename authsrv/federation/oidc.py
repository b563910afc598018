"""Signing in at an OpenID Connect provider."""

from typing import Any

from authlib.oidc.core import CodeIDToken
from joserfc.errors import JoseError

from authsrv import clock
from authsrv.core.db.models import Provider
from authsrv.core.instance import Instance
from authsrv.core.outbound import oauth_client
from authsrv.core.redirect_state import Ticket
from authsrv.federation import profile
from authsrv.federation.profile import Profile, site
from authsrv.protocol import jwt, redirects
from authsrv.protocol.errors import InputError
from authsrv.protocol.params import Params

MAX_TOKEN = 32 * 1024  # Entra's 200 groups alone take 10 KiB.
_LOGOUT_EVENT = "http://schemas.openid.net/event/backchannel-logout"


async def metadata(instance: Instance, provider: Provider) -> dict[str, Any]:
    needed = ("authorization_endpoint", "token_endpoint", "jwks_uri")
    return await instance.oauth_client.metadata(site(provider), provider.issuer, *needed)


async def authorization_url(instance: Instance, provider: Provider, ticket: Ticket, *, again: bool, hint: str) -> str:
    params = {
        "response_type": "code",
        "client_id": provider.client_id,
        "redirect_uri": profile.redirect_uri(instance.settings.issuer, provider.name),
        "scope": " ".join(provider.scopes),
        "state": ticket.state,
        "nonce": ticket.nonce,
    }
    if provider.preset != "google":  # This also obliges the provider to say when the user signed in.
        params["max_age"] = str(provider.max_age)
    if hint:
        params["login_hint"] = hint
    if again:  # Google cannot be made to ask for the password again.
        params |= {"prompt": "select_account"} if provider.preset == "google" else {"prompt": "login", "max_age": "0"}
    return redirects.with_params((await metadata(instance, provider))["authorization_endpoint"], params | ticket.pkce)


async def verify(instance: Instance, provider: Provider, token: jwt.Unverified) -> jwt.Claims:
    """Any token of the provider's, as far as its signature, issuer and times. Raises InputError."""
    keys = await instance.oauth_client.keys(site(provider), (await metadata(instance, provider))["jwks_uri"], token)
    claims = jwt.verify(token, keys)
    # Google documents both spellings.
    spellings = [provider.issuer, *([provider.issuer.partition("://")[2]] if provider.preset == "google" else [])]
    if claims.get("iss") not in spellings:
        raise InputError("its iss claim names another issuer")
    jwt.check_times(claims, clock.now())
    return claims


async def identify(instance: Instance, provider: Provider, ticket: Ticket, returned: Params) -> Profile:
    there, known = site(provider), await metadata(instance, provider)
    # RFC 9207 §2.4
    named = returned.get("iss")
    if named != provider.issuer and (named or known.get("authorization_response_iss_parameter_supported") is True):
        raise there.wrong(
            "the answer does not name the issuer that the user was sent to", "", named or "", provider.issuer
        )
    reply = await instance.oauth_client.token(
        there,
        known["token_endpoint"],
        oauth_client.Registration.at(known, provider.client_id, profile.client_secret(instance, provider)),
        grant_type="authorization_code",
        code=returned.require("code"),
        redirect_uri=profile.redirect_uri(instance.settings.issuer, provider.name),
        code_verifier=ticket.verifier,
    )
    try:
        token = jwt.parse(str(reply.get("id_token")), MAX_TOKEN)
        claims = await verify(instance, provider, token)
        expected = {"client_id": provider.client_id, "nonce": ticket.nonce}
        CodeIDToken(claims, token.header, params=expected).validate(int(clock.now()), jwt.LEEWAY)
        jwt.require_subject(claims)
    except (InputError, JoseError) as error:
        raise there.wrong(f"its ID token was refused: {error}") from None
    more = await _more_claims(instance, provider, known, claims, oauth_client.access_token(there, reply))
    # An address and the word that it is verified must come from the same place.
    mailed = claims if "email_verified" in claims or "email" not in more else more
    return describe(provider, more | claims | {name: mailed.get(name) for name in ("email", "email_verified")})


async def _more_claims(
    instance: Instance, provider: Provider, known: dict[str, Any], claims: jwt.Claims, token: str
) -> jwt.Claims:
    there = site(provider)
    if provider.preset == "entra":
        # Past 200 groups, Entra sends only a mark. The URL that comes with the mark is of a retired API.
        marks = claims.get("_claim_names")
        if not claims.get("hasgroups") and not (isinstance(marks, dict) and "groups" in marks):
            return {}
        url, body = f"{provider.api_url}/me/getMemberObjects", {"securityEnabledOnly": False}
        return {"groups": (await instance.oauth_client.json(there, url, token=token, body=body)).get("value")}
    if provider.preset == "google" or not isinstance(known.get("userinfo_endpoint"), str):
        return {}
    # Okta and others leave most claims out of an ID token that comes with an access token.
    more: jwt.Claims = await instance.oauth_client.json(there, known["userinfo_endpoint"], token=token)
    if more.get("sub") != claims["sub"]:  # OpenID Connect Core §5.3.2
        raise there.wrong("its userinfo is about another user than its ID token")
    return more


def describe(provider: Provider, claims: jwt.Claims) -> Profile:
    def string(name: str) -> str:
        return value if isinstance(value := claims.get(name), str) else ""

    # Entra has no email_verified, and a tenant's admin can write any address; xms_edov says that it owns the domain.
    verified = claims.get("xms_edov" if provider.preset == "entra" else "email_verified") is True
    email = string("email") if verified and "@" in string("email") else None
    # A private Google account may keep a company's address after its owner leaves. Only `hd` shows that it is managed.
    domain = email and profile.domain_of(string("hd") if provider.preset == "google" else email)
    at, now = claims.get("auth_time"), clock.now()
    return Profile(
        subject=claims["sub"],
        username=string("preferred_username"),
        email=email,
        domains=[domain] if domain else [],
        groups=[
            profile.group_name(provider.preset, one) for one in _strings(jwt.lookup(claims, provider.groups_claim))
        ],
        signed_in_at=min(now, at) if isinstance(at, int | float) and provider.preset != "google" else now,
        strong="mfa" in _strings(claims.get("amr")),
        session_id=string("sid") or None,
        claims={name: value for name, value in claims.items() if value is not None},
    )


def _strings(value: object) -> list[str]:
    return [
        one for one in (value if isinstance(value, list) else [value]) if isinstance(one, str) and one.isprintable()
    ]


async def verify_logout(instance: Instance, provider: Provider, unverified: str) -> jwt.Claims:
    """OpenID Connect Back-Channel Logout §2.6. Raises InputError."""
    claims = await verify(instance, provider, jwt.parse(unverified, MAX_TOKEN))
    if provider.client_id not in jwt.audiences(claims):
        raise InputError("its aud claim names another client")
    if not isinstance(claims.get("events"), dict) or _LOGOUT_EVENT not in claims["events"] or "nonce" in claims:
        raise InputError("it is not a logout token")
    jwt.require_strings(claims, "jti")
    jwt.require_subject(claims) if "sub" in claims else jwt.require_strings(claims, "sid")
    return claims
