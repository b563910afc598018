"""Fuzz one of our parsers with atheris: python -m tests.fuzz TARGET SECONDS

Each target ignores its parser's own error, and asserts what must be true of any input that the parser accepts.
"""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import atheris

with atheris.instrument_imports(include=["authsrv"]):
    from authsrv.clients import metadata
    from authsrv.guard import inbound
    from authsrv.guard.permissions import Permissions, UnlistedError
    from authsrv.protocol import challenges as challenge_headers
    from authsrv.protocol import patterns, redirects
    from authsrv.protocol import urls as url_rules
    from authsrv.protocol.errors import InputError
    from authsrv.protocol.jsonrpc import RpcError

CLIENT_ID = "https://app.test/c.json"
PERMISSIONS = Permissions(["read"], {"drop": ["write"]}, {"p": ["write"]}, {"n://{id}/*": ["write"]}, None, "deny")


def urls(data):
    typed = data.decode(errors="surrogateescape")
    for parse in (url_rules.parse_document_id, url_rules.resource_key, url_rules.to_ascii, redirects.parse):
        with suppress(InputError):
            parse(typed)
    with suppress(InputError):
        pattern = patterns.parse(typed)
        assert patterns.parse(pattern) == pattern
        patterns.require_one_owner(pattern)
    with suppress(InputError):
        url = url_rules.parse(typed)
        assert url_rules.parse(url.href).href == url.href
        assert urlsplit(typed).hostname == url.host.strip("[]") or url.address


def documents(data):
    with suppress(InputError):
        parsed = metadata.parse_document(data, CLIENT_ID)
        assert json.loads(data)["client_id"] == CLIENT_ID
        assert all(redirects.parse(uri) for uri in parsed.redirect_uris)


def messages(data):
    with suppress(RpcError, UnlistedError):
        value, parsed_messages = inbound.parse(data, {b"content-type": b"application/json"}, True)
        assert repr(value) == repr(json.loads(data))
        for message in parsed_messages:
            needed = PERMISSIONS.needed(message)
            if message.get("method") == "tools/call":
                assert message["params"]["name"] == "drop"
                assert needed == ["write"]


def challenges(data):
    for challenge in challenge_headers.parse(data.decode("latin-1")):
        quoted = {name: value.replace("\\", "\\\\").replace('"', '\\"') for name, value in challenge.params.items()}
        rebuilt = f"{challenge.scheme} " + ", ".join(f'{name}="{value}"' for name, value in quoted.items())
        assert len(rebuilt) > challenge_headers.MAX_LENGTH or challenge_headers.parse(rebuilt) == [challenge]


def call(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


KEY = {"kty": "EC", "crv": "P-256", "kid": "k", "x": "A" * 43, "y": "A" * 43}
DOCUMENT = {"client_id": CLIENT_ID, "client_name": "App", "redirect_uris": ["http://localhost:*/cb", "app://x/cb"]}
SEEDS = {
    urls: [
        CLIENT_ID,
        "http://[::1]:80/a/%2e?b#c",
        "*.bücher.example",
        "scheme:app",
        "https://github.com/a/*",
        "app://x:1/",
    ],
    documents: [
        DOCUMENT
        | {"grant_types": ["authorization_code"], "response_types": ["code"], "logo_uri": CLIENT_ID, "scope": "a"},
        DOCUMENT | {"token_endpoint_auth_method": "private_key_jwt", "jwks": {"keys": [KEY]}},
        DOCUMENT
        | {
            "token_endpoint_auth_methods_supported": ["none"],
            "jwks_uri": CLIENT_ID,
            "post_logout_redirect_uris": [CLIENT_ID],
        },
    ],
    messages: [
        call("tools/call", name="drop", arguments={"a": [1.5]}, _meta={}),
        [call("resources/read", uri="n://1/%2e"), {"id": 2, "result": {}}],
        call("completion/complete", ref={"type": "ref/prompt", "name": "p"}),
        call("subscriptions/listen", notifications={"resourceSubscriptions": ["n://1/a"], "taskIds": ["t"]}),
    ],
    challenges: [
        'Bearer error="a\\"b", scope=x, DPoP algs="ES256"',
        "Basic YQ==, Bearer resource_metadata=https://a/b",
    ],
}

if __name__ == "__main__":
    [target] = [function for function in SEEDS if function.__name__ == sys.argv[1]]
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(SEEDS[target]):
            Path(corpus, str(number)).write_text(seed if isinstance(seed, str) else json.dumps(seed))
        limits = [f"-max_total_time={sys.argv[2]}", "-timeout=5", "-seed=1", f"-artifact_prefix={corpus}/"]
        atheris.Setup([sys.argv[0], corpus, *limits], target)
        atheris.Fuzz()
