"""The files that MCP clients keep, as their own documents describe them."""

import pytest

from authsrv.protocol.errors import InputError
from tests.support.world import ISSUER

URL = "https://wiki.test/mcp"


@pytest.fixture
def one(read):
    return lambda **entry: read({"mcpServers": {"a": entry}})[0]


@pytest.mark.parametrize(
    "content",
    [
        '// Mine\n{"mcpServers": {"a": {"url": "https://wiki.test/mcp", /* Remote */},},}',
        {"a": {"url": URL}},
        {"inputs": [], "servers": {"a": {"type": "http", "url": URL, "gallery": True, "version": "1.0.0", "dev": {}}}},
        {"mcp": {"servers": {"a": {"url": URL}}}, "editor.fontSize": 12},
        {"context_servers": {"a": {"source": "custom", "enabled": True, "url": URL, "settings": {}}}},
        {"mcpServers": {"a": {"serverUrl": URL, "disabledTools": [], "headers": {}}, "b": {"enabled": False}}},
        {"mcpServers": {"a": {"httpUrl": URL, "trust": True}, "b": {"command": "b"}}, "mcp": {"excluded": ["b"]}},
        {"mcpServers": {"a": {"url": URL, "tools": ["*"]}, "b": {"command": "b"}}, "mcp": {"allowed": ["a"]}},
    ],
)
def test_each_clients_spelling_is_served(read, content):
    assert [(upstream.resource, upstream.behind) for upstream in read(content)] == [(f"{ISSUER}/a/mcp", URL)]


@pytest.mark.parametrize(
    "restriction",
    [
        {"disabledTools": ["wipe"]},
        {"excludeTools": ["wipe"]},
        {"includeTools": ["read"]},
        {"includeTools": []},
        {"tools": ["read"]},
        {"sandboxEnabled": True},
        {"envFile": ".env"},
        {"blockedTools": ["wipe"]},
    ],
)
def test_what_would_restrict_is_never_ignored(one, restriction):
    with pytest.raises(InputError, match=f"(?i){next(iter(restriction))} is not"):
        one(command="a", **restriction)


def test_names_in_any_script_get_paths_of_their_own(read):
    upstreams = read({"天气": {"url": URL}, "地图": {"url": URL}, "Погода": {"url": URL}})

    assert [upstream.options.name for upstream in upstreams] == ["天气", "地图", "Погода"]
    assert upstreams[0].path == f"/{'天气'.encode('idna').decode()}/mcp"


def test_variables_are_filled_in_and_never_shown(one, monkeypatch):
    monkeypatch.setenv("KEY", "s3cret-value")
    monkeypatch.setenv("EMPTY", "")
    env = {"A": "${ABSENT:-x}", "B": "${KEY:-x}", "C": "${EMPTY:-x}", "D": "$KEY", "E": "pa$$word"}

    command = one(command="${ABSENT:-run}", args=["--key=${KEY}", "${env:KEY}"], env=env).command
    remote = one(url="https://${ABSENT:-wiki}.test/${KEY}", headers={"X_API_KEY": "${KEY}", "Accept": "*/*"})

    assert command.argv == ("run", "--key=s3cret-value", "s3cret-value")
    assert [command.line.env[name] for name in env] == ["x", "s3cret-value", "x", "s3cret-value", "pa$$word"]
    assert remote.options.server.url == "https://wiki.test/s3cret-value"
    assert remote.options.server.credentials.fixed_headers == {"x_api_key": "s3cret-value"}
    assert "s3cret" not in f"{command} {command!r} {remote.behind}"


def test_a_variable_of_its_own_env_is_left_for_the_program_with_a_note(one):
    upstream = one(command="true", args=["--header", "Authorization:${AUTH}"], env={"AUTH": "Bearer k"})

    assert upstream.command.argv[-1] == "Authorization:${AUTH}"
    assert "keep ${AUTH} as it is written" in upstream.notes[0]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"command": "a", "args": ["${ABSENT}"]}, "needs the variable ABSENT"),
        ({"command": "a", "env": {"K": "${A:-${B}}"}}, "is not filled in"),
        ({"command": "a", "env": {"K": "${A:=x}"}}, "is not filled in"),
        ({"url": "https://${ABSENT}/mcp"}, "needs the variable ABSENT"),
        ({"url": URL, "headers": {"Authorization": "Bearer ${input:token}"}}, r"input:token. is not filled in"),
        ({"url": URL, "headers": {"X-Authsrv-Subject": "root"}}, "not the name of a header"),
        ({"url": URL, "serverUrl": "https://other.test"}, "two different URLs"),
    ],
)
def test_what_cannot_be_filled_in_or_sent_is_refused_by_name(one, entry, message):
    with pytest.raises(InputError, match=message):
        one(**entry)
