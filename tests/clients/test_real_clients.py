"""Requests like those that real MCP clients send, from registration through to refresh."""

from dataclasses import dataclass, field

import pytest
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from joserfc.jwk import RSAKey

from tests.support.apps import claims_of
from tests.support.world import RESOURCE

READ = "notes:read"
BOTH = "notes:read notes:write"
CODE_AND_REFRESH = {"grant_types": ["authorization_code", "refresh_token"], "response_types": ["code"]}
NATIVE = {"application_type": "native"}
HOME = {"client_uri": "https://code.test/project"}


@dataclass
class ClientProfile:
    """What one client sends."""

    redirect: str
    scope: str | None
    prompt: str | None = None
    state_length: int = 43
    verifier_length: int = 43
    auth_method: str | None = "none"
    scope_on_refresh: bool = False
    registration: dict = field(default_factory=dict)


OFFLINE = {"scope": f"{READ} offline_access", "prompt": "consent"}
PROFILES = {
    "python sdk 2": ClientProfile(
        f"http://127.0.0.1:41927/{'8f' * 16}/callback", **OFFLINE, verifier_length=86, registration=NATIVE
    ),
    "python sdk 2, old provider": ClientProfile(
        "http://127.0.0.1:34337/callback", **OFFLINE, verifier_length=128, auth_method=None, registration=NATIVE
    ),
    "python sdk 1": ClientProfile("http://127.0.0.1:35683/callback", READ, verifier_length=128, auth_method=None),
    "fastmcp": ClientProfile("http://localhost:41999/callback", **OFFLINE, verifier_length=128, registration=NATIVE),
    "typescript sdk 1": ClientProfile("http://127.0.0.1:33981/callback", READ, state_length=0),
    "typescript sdk 2": ClientProfile(
        "http://127.0.0.1:32963/callback", **OFFLINE, state_length=0, registration=NATIVE
    ),
    "mcp-remote": ClientProfile(
        "http://localhost:32071/oauth/callback",
        **OFFLINE,
        state_length=36,
        scope_on_refresh=True,
        registration=NATIVE | HOME | {"software_id": "00000000-0000-4000-8000-000000000000", "software_version": "0.1"},
    ),
    "inspector": ClientProfile(
        "http://127.0.0.1:6276/oauth/callback",
        f"{BOTH} offline_access",
        "consent",
        state_length=64,
        registration=NATIVE | HOME,
    ),
    "codex": ClientProfile(
        "http://127.0.0.1:46591/callback",
        f"{READ} offline_access",
        state_length=22,
        scope_on_refresh=True,
        registration=NATIVE,
    ),
    "claude code": ClientProfile(
        "http://localhost:62176/callback", f"{BOTH} offline_access", "consent", registration=NATIVE
    ),
    "gemini": ClientProfile(
        "http://localhost:34755/oauth/callback",
        f"{BOTH} admin other:api offline_access",
        state_length=22,
        verifier_length=86,
    ),
    "gemini, no scopes listed": ClientProfile(
        "http://localhost:34755/oauth/callback", "", state_length=22, verifier_length=86
    ),
    "cursor": ClientProfile(
        "cursor://cursor.test/oauth/callback", None, registration={"application_type": "web", "client_name": None}
    ),
}

LOGO = {"logo_uri": "https://cdn.test/logo.png"}
DOCUMENTS = {
    "https://claude.test/oauth/mcp-oauth-client-metadata": {
        "redirect_uris": ["https://claude.test/api/mcp/auth_callback"],
        "grant_types": ["authorization_code", "refresh_token", "urn:ietf:params:oauth:grant-type:jwt-bearer"],
    },
    "https://claude.test/oauth/claude-code-client-metadata": {
        "redirect_uris": ["http://localhost/callback", "http://127.0.0.1/callback"]
    },
    "https://chatgpt.test/oauth/client.json": {
        "redirect_uris": ["https://chatgpt.test/connector_platform_oauth_redirect"],
        "token_endpoint_auth_method": "private_key_jwt",
        "token_endpoint_auth_methods_supported": ["none", "private_key_jwt"],
        "token_endpoint_auth_signing_alg": "RS256",
        "jwks_uri": "https://chatgpt.test/oauth/jwks.json",
        **LOGO,
    },
    "https://chatgpt.test/oauth/codex/client.json": {
        "redirect_uris": ["http://127.0.0.1/callback", "http://localhost/callback"],
        "token_endpoint_auth_methods_supported": ["none"],
        **NATIVE | LOGO,
    },
    "https://vscode.test/oauth/client-metadata.json": {
        "redirect_uris": ["http://127.0.0.1:33418/", "https://vscode.test/redirect"],
        "grant_types": ["authorization_code", "refresh_token", "urn:ietf:params:oauth:grant-type:device_code"],
        "headers": {"cache_control": "no-store"},
        **NATIVE | LOGO,
    },
    "https://cursor.test/oauth/mcp-client.json": {
        "redirect_uris": [
            "https://www.cursor.test/agents/mcp/oauth/callback",
            "https://www.cursor.test/bot/mcp/oauth/callback",
            "https://grok.test/connectors-oauth-exchange-code/",
            "http://localhost:8787/callback",
            "http://127.0.0.1:8787/callback",
        ],
        "logo_uri": "https://cdn.test/logo.svg",
    },
}


@pytest.mark.parametrize("kind", ["registered", "document"])
@pytest.mark.parametrize("name", PROFILES)
async def test_a_real_clients_requests_are_accepted(world, alice, name, kind):
    profile = PROFILES[name]
    members = CODE_AND_REFRESH | {"client_name": name, "redirect_uris": [profile.redirect], "scope": profile.scope}
    if kind == "registered":
        client = await world.register(**members | profile.registration, token_endpoint_auth_method=profile.auth_method)
        assert "scope" not in client.registration
        assert (client.secret is None) == (profile.auth_method == "none")
    else:
        client = world.publish(**members)
    # Clients that are given a secret send it by Basic only, and also send their id in the body.
    token_params = {"resource": RESOURCE, "client_secret": None}
    if client.secret:
        token_params["auth"] = (client.id, client.secret)
    verifier = ("a-._~Z9" * 20)[: profile.verifier_length]
    url = client.authorization_url(
        code_challenge=create_s256_code_challenge(verifier),
        scope=profile.scope,
        prompt=profile.prompt,
        state="s" * profile.state_length or None,
    )

    code = await alice.approve(url)
    tokens = (await client.redeem(code, code_verifier=verifier, **token_params)).json()
    refresh_scope = profile.scope if profile.scope_on_refresh else None
    refreshed = (await client.refresh(tokens, scope=refresh_scope, **token_params)).json()

    claims = claims_of(refreshed["access_token"])
    assert claims["aud"] == RESOURCE
    assert claims["scope"] == (BOTH if BOTH in (profile.scope or "") else READ)


@pytest.mark.parametrize("url", DOCUMENTS)
async def test_a_published_document_works_with_each_of_its_redirects(world, alice, url):
    members = CODE_AND_REFRESH | HOME | {"token_endpoint_auth_method": "none"} | DOCUMENTS[url]
    client = world.publish(url, **members)

    for redirect in members["redirect_uris"]:
        # A client that lists a loopback redirect with no port picks one when it runs.
        client.redirect_uri = redirect.replace("localhost/", "localhost:59930/").replace(".1/", ".1:44829/")
        assert (await client.refresh(await client.connect(alice))).status_code == 200

    if "jwks_uri" in members:
        key = RSAKey.generate_key(2048, {"kid": "k1"})
        world.hosts.serve(members["jwks_uri"], {"keys": [key.as_dict(private=False)]})
        code = await alice.approve(client.authorization_url())
        assert (await client.redeem(code, **client.assertion(key, aud=f"{world.issuer}/token"))).status_code == 200
