"""Signing in at an OpenID Connect provider."""

from dataclasses import replace
from typing import Any

from authlib.oidc.core import CodeIDToken
from joserfc.errors import JoseError

from authsrv import clock
from authsrv.outbound import oauth_client
from authsrv.protocol import jsontext
from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.oauth import jwt
from authsrv.protocol.oauth.params import Params
from authsrv.server.core.db.models import Provider
from authsrv.server.core.instance import Instance
from authsrv.server.core.redirect_state import RequestSecrets
from authsrv.server.federation import claims as provider_claims
from authsrv.server.federation import profile
from authsrv.server.federation.presets import PRESETS
from authsrv.server.federation.profile import Profile, Prompt
from authsrv.server.federation.remote import remote_server

MAX_TOKEN_BYTES = 32 * 1024  # Entra's 200 groups alone take 10 KiB.
LOGOUT_TOKEN_LIFETIME = 300
"""For one that has no `exp`, as from older releases of Keycloak and authentik."""
_LOGOUT_EVENT = "http://schemas.openid.net/event/backchannel-logout"


async def _discover(instance: Instance, provider: Provider) -> dict[str, Any]:
    required = ("authorization_endpoint", "token_endpoint", "jwks_uri")
    return await instance.oauth_client.metadata(remote_server(provider), provider.issuer, *required)


async def authorization_url(
    instance: Instance, provider: Provider, ticket: RequestSecrets, *, prompt: Prompt, login_hint: str
) -> str:
    params = {"scope": " ".join(provider.scopes), "nonce": ticket.nonce}
    if provider.preset != "google":
        # OpenID Connect Core §3.1.2.1: `max_age` also obliges the provider to return `auth_time`.
        params["max_age"] = str(provider.max_age)
    if login_hint:
        params["login_hint"] = login_hint
    metadata = await _discover(instance, provider)
    params |= _prompt_params(provider, metadata, prompt)
    return profile.code_flow(instance, provider, ticket).authorization_url(metadata["authorization_endpoint"], params)


def _prompt_params(provider: Provider, metadata: dict[str, Any], prompt: Prompt) -> dict[str, str]:
    if not prompt:
        return {}
    if provider.preset == "google":  # Google cannot be made to ask for the password again.
        return {"prompt": "select_account"}
    listed = metadata.get("prompt_values_supported")
    selects_accounts = PRESETS[provider.preset].selects_accounts or (
        isinstance(listed, list) and "select_account" in listed
    )
    if prompt == "select_account" and selects_accounts:
        return {"prompt": "select_account"}
    # Other providers ignore or refuse select_account. Their sign-in form lets the person choose too.
    return {"prompt": "login", "max_age": "0"}


async def verify(instance: Instance, provider: Provider, token: jwt.Unverified) -> jwt.Claims:
    """Check the signature, issuer and times of any JWT from this provider, or raise InputError.

    The audience and the kind of token are not checked here. The caller must check them.
    """
    claims = await _verify_signature(instance, provider, token)
    jwt.check_times(claims, clock.now())
    return claims


async def _verify_signature(instance: Instance, provider: Provider, token: jwt.Unverified) -> jwt.Claims:
    """Check the signature and the issuer."""
    metadata = await _discover(instance, provider)
    keys = await instance.oauth_client.keys(remote_server(provider), metadata["jwks_uri"], token)
    claims = jwt.verify(token, keys)
    accepted_issuers = [metadata["issuer"]]
    if provider.preset == "google":  # Google documents its issuer both with and without the scheme.
        accepted_issuers.append(provider.issuer.partition("://")[2])
    if claims.get("iss") not in accepted_issuers:
        raise InputError("its iss claim names another issuer")
    return claims


async def identify(instance: Instance, provider: Provider, ticket: RequestSecrets, callback: Params) -> Profile:
    """Exchange the code for an ID token, verify it, and return what the provider says about the user."""
    remote = remote_server(provider)
    metadata = await _discover(instance, provider)
    remote.check_iss(callback.get("iss"), metadata["issuer"], metadata)

    reply = await instance.oauth_client.token(
        remote,
        metadata["token_endpoint"],
        oauth_client.Registration.at(metadata, provider.client_id, profile.client_secret(instance, provider)),
        **profile.code_flow(instance, provider, ticket).token_request(callback),
    )
    id_claims = await _verify_id_token(instance, provider, ticket, str(reply.get("id_token")))
    access_token = oauth_client.access_token(remote, reply)
    extra_claims: jwt.Claims = {}
    if provider.preset == "entra":
        extra_claims = await _fetch_entra_groups(instance, provider, id_claims, access_token)
    elif PRESETS[provider.preset].has_userinfo and isinstance(metadata.get("userinfo_endpoint"), str):
        try:
            extra_claims = await _fetch_userinfo(instance, provider, metadata["userinfo_endpoint"], access_token)
        except Refusal as failure:
            person = provider_claims.read_profile(provider, id_claims)
            ignored = [*person.ignored, f"userinfo failed, so only the ID token was used: {failure.detail}"]
            return replace(person, ignored=ignored, userinfo_failure=failure)
        if extra_claims.get("sub") != id_claims["sub"]:  # OpenID Connect Core §5.3.2
            raise remote.bad_response("its userinfo is about another user than its ID token")
    return provider_claims.read_profile(provider, provider_claims.merge(id_claims, extra_claims))


async def _verify_id_token(
    instance: Instance, provider: Provider, ticket: RequestSecrets, unverified: str
) -> jwt.Claims:
    """Validate an ID token as OpenID Connect Core §3.1.3.7 requires, and return its claims."""
    try:
        token = jwt.parse(unverified, MAX_TOKEN_BYTES)
        claims = await verify(instance, provider, token)
        expected = {"client_id": provider.client_id, "nonce": ticket.nonce}
        CodeIDToken(claims, token.header, params=expected).validate(int(clock.now()), jwt.LEEWAY)
        jwt.require_subject(claims)
    except (InputError, JoseError) as error:
        raise remote_server(provider).bad_response(f"its ID token was refused: {error}") from None
    return claims


async def _fetch_entra_groups(
    instance: Instance, provider: Provider, id_claims: jwt.Claims, access_token: str
) -> jwt.Claims:
    """Fetch the `groups` claim from Microsoft Graph if the ID token says that it was left out.

    Past 200 groups, Entra sends only an overage marker. We ignore the URL in the marker, which names a retired API.
    """
    omitted_claims = id_claims.get("_claim_names")
    groups_omitted = id_claims.get("hasgroups") or (isinstance(omitted_claims, dict) and "groups" in omitted_claims)
    if not groups_omitted:
        return {}
    reply = await instance.oauth_client.json(
        remote_server(provider),
        f"{provider.api_url}/me/getMemberObjects",
        token=access_token,
        body={"securityEnabledOnly": False},
    )
    return {"groups": reply.get("value")}


async def _fetch_userinfo(instance: Instance, provider: Provider, url: str, access_token: str) -> jwt.Claims:
    """Fetch the claims that Okta and others leave out of an ID token that comes with an access token."""
    remote = remote_server(provider)
    headers = {"accept": "application/json, application/jwt", "authorization": f"Bearer {access_token}"}
    answer = await instance.oauth_client.ask(remote, url, headers)
    if answer.status != 200:
        raise remote.bad_response(f"{url} answered with status {answer.status}")
    try:
        if not answer.headers.get("content-type", "").lower().startswith("application/jwt"):
            return jsontext.load_object(answer.body)
        # OpenID Connect Core §5.3.2: Keycloak and Authelia can be set to sign it.
        token = jwt.parse(answer.body.decode(errors="replace").strip(), MAX_TOKEN_BYTES)
        claims = await _verify_signature(instance, provider, token)
        if provider.client_id not in jwt.audiences(claims):
            raise InputError("its aud claim names another client")
        return claims
    except InputError as error:
        raise remote.bad_response(f"the answer of {url} was refused: {error}") from None


async def verify_logout(instance: Instance, provider: Provider, unverified: str) -> jwt.Claims:
    """Validate a logout token (OpenID Connect Back-Channel Logout §2.6) and return its claims, or raise InputError."""
    claims = await _verify_signature(instance, provider, jwt.parse(unverified, MAX_TOKEN_BYTES))
    if "exp" not in claims and type(claims.get("iat")) in (int, float):
        claims["exp"] = claims["iat"] + LOGOUT_TOKEN_LIFETIME
    jwt.check_times(claims, clock.now())
    if provider.client_id not in jwt.audiences(claims):
        raise InputError("its aud claim names another client")
    if not isinstance(claims.get("events"), dict) or _LOGOUT_EVENT not in claims["events"] or "nonce" in claims:
        raise InputError("it is not a logout token")
    jwt.require_strings(claims, "jti")
    if "sub" in claims:
        jwt.require_subject(claims)
    else:
        jwt.require_strings(claims, "sid")
    return claims
