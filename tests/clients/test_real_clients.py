"""The shapes of request that real MCP clients send, each taken from registration through refresh."""

from dataclasses import dataclass, field

import pytest
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from joserfc.jwk import RSAKey

from tests.support.apps import claims_of, present
from tests.support.world import RESOURCE

READ, BOTH = "notes:read", "notes:read notes:write"
CODE_AND_REFRESH = {"grant_types": ["authorization_code", "refresh_token"], "response_types": ["code"]}
NATIVE = {"application_type": "native"}
HOME = {"client_uri": "https://code.test/project"}


@dataclass
class Shape:
    redirect: str
    scope: str | None
    prompt: str | None = None
    state: int = 43
    verifier: int = 43
    method: str | None = "none"
    scope_on_refresh: bool = False
    registration: dict = field(default_factory=dict)


OFFLINE = {"scope": f"{READ} offline_access", "prompt": "consent"}
SHAPES = {
    "python sdk 2": Shape(f"http://127.0.0.1:41927/{'8f' * 16}/callback", **OFFLINE, verifier=86, registration=NATIVE),
    "python sdk 2, old provider": Shape(
        "http://127.0.0.1:34337/callback", **OFFLINE, verifier=128, method=None, registration=NATIVE
    ),
    "python sdk 1": Shape("http://127.0.0.1:35683/callback", READ, verifier=128, method=None),
    "fastmcp": Shape("http://localhost:41999/callback", **OFFLINE, verifier=128, registration=NATIVE),
    "typescript sdk 1": Shape("http://127.0.0.1:33981/callback", READ, state=0),
    "typescript sdk 2": Shape("http://127.0.0.1:32963/callback", **OFFLINE, state=0, registration=NATIVE),
    "mcp-remote": Shape(
        "http://localhost:32071/oauth/callback",
        **OFFLINE,
        state=36,
        scope_on_refresh=True,
        registration=NATIVE | HOME | {"software_id": "00000000-0000-4000-8000-000000000000", "software_version": "0.1"},
    ),
    "inspector": Shape(
        "http://127.0.0.1:6276/oauth/callback", f"{BOTH} offline_access", "consent", 64, registration=NATIVE | HOME
    ),
    "codex": Shape(
        "http://127.0.0.1:46591/callback",
        f"{READ} offline_access",
        state=22,
        scope_on_refresh=True,
        registration=NATIVE,
    ),
    "claude code": Shape("http://localhost:62176/callback", f"{BOTH} offline_access", "consent", registration=NATIVE),
    "gemini": Shape("http://localhost:34755/oauth/callback", f"{BOTH} admin other:api offline_access", None, 22, 86),
    "gemini, no scopes listed": Shape("http://localhost:34755/oauth/callback", "", state=22, verifier=86),
    "cursor": Shape(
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
@pytest.mark.parametrize("name", SHAPES)
async def test_a_real_clients_requests_are_accepted(world, alice, name, kind):
    shape = SHAPES[name]
    members = CODE_AND_REFRESH | {"client_name": name, "redirect_uris": [shape.redirect], "scope": shape.scope}
    if kind == "registered":
        client = await world.register(**members | shape.registration, token_endpoint_auth_method=shape.method)
        assert "scope" not in client.registration
        assert (client.secret is None) == (shape.method == "none")
    else:
        client = world.publish(**members)
    # Those that are given a secret send it by Basic, and their id in the body too.
    sent = present({"resource": RESOURCE, "auth": client.secret and (client.id, client.secret)}) | {
        "client_secret": None
    }
    verifier = ("a-._~Z9" * 20)[: shape.verifier]
    asked = {"scope": shape.scope, "prompt": shape.prompt, "state": "s" * shape.state or None}

    code = await alice.approve(client.authorization_url(code_challenge=create_s256_code_challenge(verifier), **asked))
    tokens = (await client.redeem(code, code_verifier=verifier, **sent)).json()
    refreshed = (await client.refresh(tokens, scope=shape.scope if shape.scope_on_refresh else None, **sent)).json()

    claims = claims_of(refreshed["access_token"])
    assert (claims["aud"], claims["scope"]) == (RESOURCE, BOTH if BOTH in (shape.scope or "") else READ)


@pytest.mark.parametrize("url", DOCUMENTS)
async def test_a_published_document_works_with_each_of_its_redirects(world, alice, url):
    members = CODE_AND_REFRESH | HOME | {"token_endpoint_auth_method": "none"} | DOCUMENTS[url]
    client = world.publish(url, **members)

    for redirect in members["redirect_uris"]:
        client.redirect_uri = redirect.replace("localhost/", "localhost:59930/").replace(".1/", ".1:44829/")
        assert (await client.refresh(await client.connect(alice))).status_code == 200

    if "jwks_uri" in members:
        key = RSAKey.generate_key(2048, {"kid": "k1"})
        world.hosts.serve(members["jwks_uri"], {"keys": [key.as_dict(private=False)]})
        code = await alice.approve(client.authorization_url())
        assert (await client.redeem(code, **client.assertion(key, aud=f"{world.issuer}/token"))).status_code == 200
