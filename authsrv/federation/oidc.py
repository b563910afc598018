"""Signing in at an OpenID Connect provider."""

from typing import Any

from authlib.oidc.core import CodeIDToken
from joserfc.errors import JoseError

from authsrv import clock
from authsrv.core.db.models import Provider
from authsrv.core.instance import Instance
from authsrv.core.outbound import oauth_client
from authsrv.core.redirect_state import RequestSecrets
from authsrv.federation import profile
from authsrv.federation.profile import Profile
from authsrv.federation.remote import remote_server
from authsrv.protocol import jwt, redirects
from authsrv.protocol.errors import InputError
from authsrv.protocol.params import Params

MAX_TOKEN_BYTES = 32 * 1024  # Entra's 200 groups alone take 10 KiB.
_LOGOUT_EVENT = "http://schemas.openid.net/event/backchannel-logout"


async def _discover(instance: Instance, provider: Provider) -> dict[str, Any]:
    required = ("authorization_endpoint", "token_endpoint", "jwks_uri")
    return await instance.oauth_client.metadata(remote_server(provider), provider.issuer, *required)


async def authorization_url(
    instance: Instance, provider: Provider, ticket: RequestSecrets, *, reauthenticate: bool, login_hint: str
) -> str:
    params = {
        "response_type": "code",
        "client_id": provider.client_id,
        "redirect_uri": profile.redirect_uri(instance.settings.issuer, provider.name),
        "scope": " ".join(provider.scopes),
        "state": ticket.state,
        "nonce": ticket.nonce,
    }
    if provider.preset != "google":
        # OpenID Connect Core §3.1.2.1: `max_age` also obliges the provider to return `auth_time`.
        params["max_age"] = str(provider.max_age)
    if login_hint:
        params["login_hint"] = login_hint
    if reauthenticate and provider.preset == "google":
        params["prompt"] = "select_account"  # Google cannot be made to ask for the password again.
    elif reauthenticate:
        params["prompt"] = "login"
        params["max_age"] = "0"
    metadata = await _discover(instance, provider)
    return redirects.with_params(metadata["authorization_endpoint"], params | ticket.pkce)


async def verify(instance: Instance, provider: Provider, token: jwt.Unverified) -> jwt.Claims:
    """Check the signature, issuer and times of any JWT from this provider, or raise InputError.

    The audience and the kind of token are not checked here. The caller must check them.
    """
    metadata = await _discover(instance, provider)
    keys = await instance.oauth_client.keys(remote_server(provider), metadata["jwks_uri"], token)
    claims = jwt.verify(token, keys)
    accepted_issuers = [provider.issuer]
    if provider.preset == "google":  # Google documents its issuer both with and without the scheme.
        accepted_issuers.append(provider.issuer.partition("://")[2])
    if claims.get("iss") not in accepted_issuers:
        raise InputError("its iss claim names another issuer")
    jwt.check_times(claims, clock.now())
    return claims


async def identify(instance: Instance, provider: Provider, ticket: RequestSecrets, callback: Params) -> Profile:
    """Exchange the code for an ID token, verify it, and return what the provider says about the user."""
    remote = remote_server(provider)
    metadata = await _discover(instance, provider)
    # RFC 9207 §2.4: `iss` must match if it is present, and must be present if the metadata says that it will be.
    iss = callback.get("iss")
    iss_required = metadata.get("authorization_response_iss_parameter_supported") is True
    if iss != provider.issuer and (iss or iss_required):
        raise remote.bad_response(
            "the answer does not name the issuer that the user was sent to", sent=iss or "", expected=provider.issuer
        )
    reply = await instance.oauth_client.token(
        remote,
        metadata["token_endpoint"],
        oauth_client.Registration.at(metadata, provider.client_id, profile.client_secret(instance, provider)),
        grant_type="authorization_code",
        code=callback.require("code"),
        redirect_uri=profile.redirect_uri(instance.settings.issuer, provider.name),
        code_verifier=ticket.verifier,
    )
    id_claims = await _verify_id_token(instance, provider, ticket, str(reply.get("id_token")))
    access_token = oauth_client.access_token(remote, reply)
    if provider.preset == "entra":
        extra_claims = await _fetch_entra_groups(instance, provider, id_claims, access_token)
    else:
        extra_claims = await _fetch_userinfo(instance, provider, metadata, id_claims, access_token)
    return profile_from_claims(provider, _merge_claims(id_claims, extra_claims))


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


async def _fetch_userinfo(
    instance: Instance, provider: Provider, metadata: dict[str, Any], id_claims: jwt.Claims, access_token: str
) -> jwt.Claims:
    """Fetch the claims that Okta and others leave out of an ID token that comes with an access token."""
    endpoint = metadata.get("userinfo_endpoint")
    if provider.preset == "google" or not isinstance(endpoint, str):
        return {}
    remote = remote_server(provider)
    userinfo: jwt.Claims = await instance.oauth_client.json(remote, endpoint, token=access_token)
    if userinfo.get("sub") != id_claims["sub"]:  # OpenID Connect Core §5.3.2
        raise remote.bad_response("its userinfo is about another user than its ID token")
    return userinfo


def _merge_claims(id_claims: jwt.Claims, extra_claims: jwt.Claims) -> jwt.Claims:
    """Combine the two sets of claims, preferring the ID token's."""
    merged = extra_claims | id_claims
    # Both email claims must come from one source, or `email_verified` could vouch for a different address.
    email_source = id_claims
    if "email_verified" not in id_claims and "email" in extra_claims:
        email_source = extra_claims
    merged["email"] = email_source.get("email")
    merged["email_verified"] = email_source.get("email_verified")
    return merged


def profile_from_claims(provider: Provider, claims: jwt.Claims) -> Profile:
    """Build a profile from claims that have already been verified."""
    email = _verified_email(provider, claims)
    groups = _printable_strings(jwt.lookup(claims, provider.groups_claim))
    return Profile(
        subject=claims["sub"],
        username=_string_claim(claims, "preferred_username"),
        email=email,
        domains=_verified_domains(provider, claims, email),
        groups=[profile.group_name(provider.preset, group) for group in groups],
        signed_in_at=_signed_in_at(provider, claims),
        strong="mfa" in _printable_strings(claims.get("amr")),
        session_id=_string_claim(claims, "sid") or None,
        claims={name: value for name, value in claims.items() if value is not None},
    )


def _verified_email(provider: Provider, claims: jwt.Claims) -> str | None:
    # Entra has no `email_verified`, and a tenant's admin can write any address. Its `xms_edov` claim says that the
    # tenant owns the address's domain.
    verified = claims.get("xms_edov" if provider.preset == "entra" else "email_verified") is True
    email = _string_claim(claims, "email")
    return email if verified and "@" in email else None


def _verified_domains(provider: Provider, claims: jwt.Claims, email: str | None) -> list[str]:
    if email is None:
        return []
    # A private Google account may keep a company's address after its owner leaves. Only `hd` shows that it is managed.
    domain = profile.domain_of(_string_claim(claims, "hd") if provider.preset == "google" else email)
    return [domain] if domain else []


def _signed_in_at(provider: Provider, claims: jwt.Claims) -> float:
    auth_time = claims.get("auth_time")
    # Google cannot be made to ask for the password again, so every return from it counts as a new sign-in.
    if provider.preset == "google" or not isinstance(auth_time, int | float):
        return clock.now()
    return min(clock.now(), auth_time)


def _string_claim(claims: jwt.Claims, name: str) -> str:
    value = claims.get(name)
    return value if isinstance(value, str) else ""


def _printable_strings(claim: object) -> list[str]:
    """Read a claim that may be one string or a list of them, and drop every other value."""
    values = claim if isinstance(claim, list) else [claim]
    return [value for value in values if isinstance(value, str) and value.isprintable()]


async def verify_logout(instance: Instance, provider: Provider, unverified: str) -> jwt.Claims:
    """Validate a logout token (OpenID Connect Back-Channel Logout §2.6) and return its claims, or raise InputError."""
    claims = await verify(instance, provider, jwt.parse(unverified, MAX_TOKEN_BYTES))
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
