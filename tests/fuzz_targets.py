"""The parsers that `make fuzz` tries, and the inputs that it starts from.

Each target ignores its parser's own error, and asserts what must be true of any input that the parser accepts.
"""

import html
import json
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import ValidationError

from authsrv.guard.http import inbound, large_replies
from authsrv.guard.permissions import Permissions, UnlistedError
from authsrv.protocol import jsontext, text
from authsrv.protocol import urls as url_rules
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import approvals, recorded, sse, tool_rules, tools
from authsrv.protocol.mcp import conditions as condition_rules
from authsrv.protocol.mcp.jsonrpc import RpcError
from authsrv.protocol.mcp.judge import Judge
from authsrv.protocol.mcp.targets import Target
from authsrv.protocol.mcp.tool_rules import Asker, Rulebook, ToolRule
from authsrv.protocol.oauth import challenges as challenge_headers
from authsrv.protocol.oauth import patterns, redirects
from authsrv.proxy import mcp_servers
from authsrv.proxy.backends.stdio.command import Command
from authsrv.server.clients import metadata
from authsrv.server.federation.own_login.messages import Completion
from authsrv.server.web.pages import revealing

CLIENT_ID = "https://app.test/c.json"
PERMISSIONS = Permissions(
    scopes=["read"],
    tools={"drop": ["write"]},
    prompts={"p": ["write"]},
    resources={"n://{id}/*": ["write"]},
    methods=None,
    unlisted="deny",
    public_tools=[],
)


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


def as_written(data):
    """Its members in order, and each number with its own digits."""
    return json.loads(data, object_pairs_hook=tuple, parse_int=str.encode, parse_float=str.encode)


def messages(data):
    with suppress(RpcError, UnlistedError):
        value, parsed_messages = inbound.parse(data, {b"content-type": b"application/json"}, True)
        assert as_written(jsontext.encode_message(value)) == as_written(data)
        for message in parsed_messages:
            needed = PERMISSIONS.needed(message)
            if message.method == "tools/call":
                assert message.params["name"] == "drop"
                assert needed == ["write"]


def challenges(data):
    for challenge in challenge_headers.parse(data.decode("latin-1")):
        quoted = {name: value.replace("\\", "\\\\").replace('"', '\\"') for name, value in challenge.params.items()}
        rebuilt = f"{challenge.scheme} " + ", ".join(f'{name}="{value}"' for name, value in quoted.items())
        assert len(rebuilt) > challenge_headers.MAX_LENGTH or challenge_headers.parse(rebuilt) == [challenge]


def arguments(data):
    """What is approved, what is shown and what is sent on are all the same."""
    with suppress(InputError):
        parsed = jsontext.loads(data)
        encoded = approvals.encode_arguments(approvals.load(data))
        assert repr(json.loads(encoded)) == repr(parsed)
        assert json.loads(approvals.canonical(encoded)) == parsed
        assert approvals.canonical(approvals.canonical(encoded)) == approvals.canonical(encoded)


def shown_text(data):
    """Nothing is lost, nothing stays hidden, and nothing becomes markup."""
    sent = data.decode(errors="surrogateescape")
    page = str(revealing.reveal(sent))
    assert all(map(text.can_be_seen, page.replace("</mark>\n", "")))
    read_back = ""
    for marked, plain in re.findall("<mark>(.*?)</mark>\n?|([^<]+)", re.sub("</?bdi>", "", page)):
        codes = re.findall(r"U\+([0-9A-F]+)", marked)
        read_back += "\n" if marked == "↵" else "".join(chr(int(code, 16)) for code in codes) + html.unescape(plain)
    assert read_back == sent


def tool_patterns(data):
    """Whatever a rule would allow, the same pattern denies and asks about."""
    typed, _, name = data.decode(errors="surrogateescape").partition("\n")
    with suppress(InputError):
        pattern = tool_rules.parse_pattern(typed)
        assert tool_rules.parse_pattern(pattern) == pattern
        for known in ({}, {name: tools.KnownTool("write", "write", "")}):

            def verdict(of_rule, default, known=known):
                rulebook = Rulebook(default=default, rules=(ToolRule("1", pattern, of_rule),), tools=known)
                return Judge(rulebook).decide(Target.parse(name), Asker(frozenset(), "")).verdict

            if verdict("allow", "deny") == "allow":
                assert verdict("deny", "allow") == "deny"
                assert verdict("ask", "allow") == verdict("ask", "deny") == "ask"


def conditions(data):
    """A condition reads back as it is stored, and no arguments meet both it and its opposite."""
    typed, _, sent = data.decode(errors="surrogateescape").partition("\n")
    with suppress(InputError):
        condition = condition_rules.parse(typed)
        written = (str(condition),)
        assert condition_rules.parse(*written) == condition_rules.stored(*written) == condition
        given = jsontext.loads(sent.encode(errors="surrogateescape"), exact=True)
        schema = given.get("schema") if isinstance(given, dict) else None
        declared = tools.declared_arguments([{"inputSchema": schema or {"properties": {"a": {}, "b": {}}}}])
        known = {"t": tools.KnownTool("write", "write", "", arguments=declared)}

        def passes(**condition):
            rule = ToolRule("1", "t", "deny", record=("a", "a.b"), **condition)
            judge = Judge(Rulebook(rules=(rule,), tools=known))
            asker = Asker(frozenset(), "", subject="u")
            if kept := judge.arguments_to_record(Target("tool", "t"), asker, given):
                json.dumps(recorded.for_showing(kept), ensure_ascii=False, allow_nan=False).encode()
            return judge.decide(Target("tool", "t"), asker, arguments=given).allowed

        assert not (passes(when=written) and passes(unless=written))


def server_files(data):
    with suppress(InputError):
        for upstream in mcp_servers.parse(text.decode_file(data), "mcp.json"):
            if "command" in upstream:
                command = Command.parse(upstream, Path("data"), "/mcp")
                assert command.argv[0]
                for word in (*command.argv, *command.env, *command.env.values()):
                    assert b"\0" not in word.encode(errors="surrogateescape")


def logins(data):
    with suppress(InputError, ValidationError):
        completion = Completion.model_validate(jsontext.loads(data))
        for organization in completion.organizations or ():
            assert organization.id.isprintable()
            assert completion.claims_for_tools(organization).isascii()
        assert (completion.subject or "").isprintable()


def replies(data):
    """An event stream reads the same however it is cut, and a reply's outline is that reply."""

    def events(size):
        seen = []
        rewriter = sse.Rewriter(lambda event_id: event_id, lambda payload: seen.append(payload) or payload, 2**20)
        for start in range(0, len(data), size):
            rewriter.feed(data[start : start + size])
        return seen

    assert events(1) == events(3) == events(len(data) + 1)
    with suppress(InputError):
        parsed = jsontext.loads(data)
        outline = large_replies.load_outline(b'{"result":%s%s}' % (data, b" " * 20_000), {"result"})
        written = json.loads(jsontext.encode_message(outline))
        assert written == {"result": parsed}


def times(data):
    with suppress(InputError):
        assert text.parse_past_time(data.decode(errors="surrogateescape"), 1.8e9) < 3e11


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
    arguments: ['{"b": [1.50, -0, 1e400, true, null], "a": {"\\u00e9": "x\\ud83d\\ude00"}}'],
    shown_text: [" a<b>&amp;\n\u202e\u05d0 1\t "],
    tool_patterns: ["delete_*\ndelete_note", "Class: Write\nx", "a?[b]\nax[b]", "*note\n0123456789ab_note"],
    conditions: [
        'a|b under /p/{user_id}, "/q,r"\n{"a": "/p/u/x", "b": ["/q,r"]}',
        'a.b >= -0.5\n{"a": [{"b": 1e2}], "schema": {"properties": {"a": {"items": {"$ref": "#"}}, "b": {}}}}',
        'a like x*?y\n{"a": "x1y"}',
        'a in (1, true)\n{"a": true}',
        'a host *.b.test\n{"a": "https://a.b.test/"}',
        'a domain b.test\n{"a": "a@b.test"}',
    ],
    server_files: [
        {"mcpServers": {"a": {"command": "npx -y 'a b'", "args": ["{user_dir}", 1], "env": {"K": "{connection:x}"}}}},
        {"servers": {"b": {"url": "https://b.test/mcp", "type": "http"}, "c": {"command": ["c"], "shared": True}}},
    ],
    logins: [
        {"login": "a", "subject": 7, "email": "a@b.test", "organizations": [{"id": 1, "name": "A", "claims": {}}]}
    ],
    replies: ['\ufeffid: 1\r\ndata: {"a":\rdata\n\n: x\r\r', {"tools": [{"a": [1.5, "x"]}]}],
    times: ["2026-03-03", "2026-03-03T10:00+02:00", "2 hours"],
}


def seeds_of(target):
    return [(seed if isinstance(seed, str) else json.dumps(seed)).encode() for seed in SEEDS[target]]
