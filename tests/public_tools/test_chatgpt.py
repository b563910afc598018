"""The challenge in the form that OpenAI's documents give. ChatGPT itself is not run."""

import re

import pytest

from tests.public_tools.conftest import Shop
from tests.support.guarded import call, rpc
from tests.support.tools import READS, tool

CHATGPT = "https://chatgpt.com/oauth/client.json"
METADATA = "https://notes.test/.well-known/oauth-protected-resource/mcp"


def challenge_in(response):
    assert response.status_code == 200
    result = response.json()["result"]
    assert result["isError"]
    [challenge] = result["_meta"]["mcp/www_authenticate"]
    assert challenge.startswith("Bearer ")
    return dict(re.findall(r'(\w+)="([^"]*)"', challenge))


async def token_of(world, alice, client_id):
    return (await world.publish(client_id).connect(alice))["access_token"]


async def test_without_a_token_it_is_known_by_its_user_agent(shop):
    assert challenge_in(await shop.anonymous(call("add_note"), user_agent="openai-mcp/1.0.0")) == {
        "error": "insufficient_scope",
        "error_description": "Sign in to use this tool.",
        "resource_metadata": METADATA,
        "scope": "notes:read notes:write",
    }
    for message, headers in [
        (call("add_note"), {"user_agent": "openai-mcp/1.0.0 (Codex)"}),
        (rpc("prompts/get", name="x"), {"user_agent": "openai-mcp/1.0.0"}),
        (call("search"), {"user_agent": "openai-mcp/1.0.0", "authorization": "Bearer expired"}),
    ]:
        assert (await shop.anonymous(message, **headers)).status_code == 401
    assert shop.bodies == []


@pytest.mark.parametrize("client_id", [CHATGPT, "https://chatgpt.com/oauth/A1b2/client.json"])
async def test_with_a_token_it_is_known_by_its_id_at_any_server(world, alice, client_id):
    server = Shop(world, public_tools=[])
    server.offer(tool("own", READS, securitySchemes=[{"type": "noauth"}, {"type": "oauth2", "scopes": ["own"]}]))
    token = await token_of(world, alice, client_id)

    found = challenge_in(await server.call(token, call("add_note")))

    assert (found["error"], found["scope"]) == ("insufficient_scope", "notes:read notes:write")
    assert server.ran == []
    schemes = await server.schemes(token)
    assert schemes["add_note"] == [{"type": "oauth2", "scopes": ["notes:read", "notes:write"]}]
    assert schemes["own"] == [{"type": "oauth2", "scopes": ["notes:read", "own"]}]


@pytest.mark.parametrize(
    "client_id",
    [
        "https://chatgpt.com/oauth/codex/client.json",
        "https://chatgpt.com/oauth/codex/A1b2/client.json",
        "https://chatgpt.com.app.test/oauth/client.json",
    ],
)
async def test_any_other_client_gets_the_403_whatever_its_user_agent(shop, world, alice, client_id):
    token = await token_of(world, alice, client_id)

    assert (await shop.call(token, call("add_note"), user_agent="openai-mcp/1.0.0")).status_code == 403
