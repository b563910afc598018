"""Patterns and the decision, as pure functions."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from authsrv.protocol import urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import lookalikes, patterns, policy
from authsrv.protocol.oauth.policy import VERDICTS, Rule, Subject

ID = "0123456789abcdef01234567"
DOCUMENT = Subject("document", "https://x.a.test/p/c.json")


def decide(rules, subject=DOCUMENT, default="allow", resource="r1"):
    if isinstance(rules, str):
        lines = [line.split() for line in rules.split(",") if line]
        rules = [Rule(str(number), patterns.parse(typed), verdict) for number, (verdict, typed) in enumerate(lines)]
    return policy.decide(policy.index(rules), default, subject, resource, now=100)


@pytest.mark.parametrize(
    ("typed", "pattern"),
    [
        ("  Example.COM\t", "example.com"),
        ("https://Example.com/", "example.com"),
        ("https://example.com:443/*", "example.com"),
        ("'*.Example.com'", "*.example.com"),
        ("https://*.example.com/", "*.example.com"),
        ("Bücher.example", "xn--bcher-kva.example"),
        ("faß.de", "xn--fa-hia.de"),
        ("HTTPS://Bücher.example/OAuth/client.json", "https://xn--bcher-kva.example/OAuth/client.json"),
        ("example.com/%61pps/*", "https://example.com/apps/*"),
        ("example.com/%%333", "https://example.com/%2533"),
        ("example.com:8443", "https://example.com:8443/*"),
        ("[::1]", "[::1]"),
        ("LoopBack", "loopback"),
        ("scheme:Cursor://", "scheme:cursor"),
        (ID.upper(), ID),
    ],
)
def test_patterns_work_as_people_type_them(typed, pattern):
    assert patterns.parse(typed) == pattern
    assert patterns.parse(pattern) == pattern


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("*", "policy default"),
        ("", "policy default"),
        ("*.com", "NAME.com"),
        ("*.co.uk", "NAME.co.uk"),
        ("*.github.io", "NAME.github.io"),
        ("*.amazonaws.com", "anyone can get a name"),
        ("raw.githubusercontent.com", "exact URL"),
        ("https://cdn.jsdelivr.net/npm/*", "exact URL"),
        ("https://ipfs.io/ipfs/*", "exact URL"),
        ("https://storage.googleapis.com/*", "exact URL"),
        ("s3.amazonaws.com", "exact URL"),
        ("example.*", "example.com or *.example.com"),
        ("*example.com", "example.com or *.example.com"),
        (".example.com", "Use *.example.com"),
        ("example.com.", "Use example.com"),
        ("https://example.com/apps*", "Use https://example.com/*"),
        ("https://example.com/a/*/c", "Use https://example.com/a/*"),
        ("*.example.com/apps/*", "Use *.example.com"),
        ("http://example.com/c", "Use https://example.com/c"),
        ("http://localhost:3000/cb", "Use loopback"),
        ("cursor://host/cb", "Use scheme:cursor"),
        ("claude", "whole host name"),
        ("a.test b.test", "character ' '"),
    ],
)
def test_unsafe_patterns_are_refused_with_the_nearest_safe_one(typed, advice):
    with pytest.raises(InputError) as raised:
        patterns.require_one_owner(patterns.parse(typed))

    assert advice in str(raised.value)


@pytest.mark.parametrize(
    ("pattern", "client_id", "matches"),
    [
        ("*.a.test", "https://x.y.a.test/c", True),
        ("*.a.test", "https://a.test/c", False),
        ("*.a.test", "https://xa.test/c", False),
        ("*.a.test", "https://a.test.b.test/c", False),
        ("a.test", "https://x.a.test/c", False),
        ("faß.de", "https://fass.de/c", False),
        ("a.test/me/*", "https://a.test/me/c", True),
        ("a.test/me/*", "https://a.test/me2/c", False),
        ("a.test/me/*", "https://a.test/c?/me/", False),
        ("a.test/me/*", "https://a.test:8443/me/c", False),
        ("a.test/me/c", "https://A.test:443/%6De/c", True),
        ("a.test/me/c", "https://a.test/me/sibling", False),
    ],
)
def test_matching(pattern, client_id, matches):
    assert (decide(f"trust {pattern}", Subject("document", client_id)).verdict == "trust") == matches


@pytest.mark.parametrize(
    ("rules", "verdict"),
    [
        ("", "allow"),
        ("trust x.a.test/p/c.json, deny *.test", "deny"),
        ("trust x.a.test/p/c.json, review x.a.test/p/*", "trust"),
        ("trust x.a.test/p/*, review x.a.test", "trust"),
        ("trust x.a.test, review *.a.test", "trust"),
        ("trust *.a.test, review *.test", "trust"),
        ("trust x.a.test, review x.a.test", "review"),
        ("deny loopback", "allow"),
    ],
)
def test_a_deny_wins_then_the_most_specific_then_the_stricter(rules, verdict):
    assert decide(rules).verdict == verdict


@pytest.mark.parametrize(
    ("rules", "redirects", "verdict"),
    [
        ("trust a.test", "https://a.test/cb", "allow"),
        ("trust a.test", "https://a.test/cb https://b.test/cb", "review"),
        ("trust a.test, deny b.test", "https://a.test/cb https://b.test/cb", "deny"),
        ("trust loopback", "http://localhost/cb http://[::1]/cb", "allow"),
        ("trust a.test", "someapp://a.test/cb", "review"),
        ("deny scheme:someapp", "SomeApp://a.test/cb", "deny"),
        (f"trust {ID}", "https://b.test/cb", "trust"),
    ],
)
def test_a_registered_client_gets_its_worst_redirects_verdict(rules, redirects, verdict):
    assert decide(rules, Subject("registered", ID, redirects.split()), "review").verdict == verdict


def test_a_static_client_is_trusted_unless_denied():
    assert decide("", Subject("static", ID), "deny").verdict == "trust"
    assert decide(f"deny {ID}", Subject("static", ID)).verdict == "deny"


def test_a_rule_counts_only_for_its_resources_and_until_it_expires():
    assert decide([Rule("1", "x.a.test", "deny", resources=["r2"])]).verdict == "allow"
    assert decide([Rule("1", "x.a.test", "deny", resources=["r1"], expires_at=101)]).verdict == "deny"
    assert decide([Rule("1", "x.a.test", "deny", expires_at=100)]).verdict == "allow"


def some(*values):
    return st.lists(st.sampled_from(values), unique=True, max_size=2)


PATTERNS = [DOCUMENT.id, "https://x.a.test/p/*", "x.a.test", "*.a.test", "b.test", "loopback", "scheme:app", ID]
RULE = st.builds(
    Rule,
    id=st.uuids().map(str),
    pattern=st.sampled_from(PATTERNS),
    verdict=st.sampled_from(VERDICTS),
    resources=some("r1", "r2"),
    scopes=some("s1", "s2"),
    groups=some("g1", "g2"),
    approved=st.booleans(),
)
SUBJECT = st.builds(
    lambda kind, redirects, changed: Subject(kind, DOCUMENT.id if kind == "document" else ID, redirects, changed),
    st.sampled_from(["document", "registered", "static"]),
    some("https://x.a.test/cb", "https://b.test/cb", "http://localhost/cb", "app://x/cb"),
    st.booleans(),
)


def admitted(decision):
    """Every (group, scope) that gets in without review."""
    pairs = [(group, scope) for group in ("g1", "g2", "g3") for scope in ("s1", "s2", "s3")]
    gets_in = decision.verdict in ("trust", "allow")
    return {(g, s) for g, s in pairs if gets_in and not decision.excluding([g]) and decision.permits(s)}


@given(st.lists(RULE, max_size=8), SUBJECT, st.sampled_from(VERDICTS), st.randoms())
def test_the_verdict_does_not_depend_on_rule_order(rules, subject, default, chance):
    renamed = [Rule(**vars(rule) | {"id": str(chance.random())}) for rule in chance.sample(rules, len(rules))]
    renamed = [Rule(**vars(rule) | {"id": f"{rule.id}-{number}"}) for number, rule in enumerate(renamed)]

    one = decide(rules, subject, default)
    other = decide(renamed, subject, default)

    assert one.verdict == other.verdict
    assert admitted(one) == admitted(other)


@given(st.lists(RULE, max_size=8), RULE, SUBJECT, st.sampled_from(VERDICTS))
def test_adding_a_deny_never_admits_anyone(rules, extra, subject, default):
    before = decide(rules, subject, default)
    after = decide([*rules, Rule("new", extra.pattern, "deny", extra.resources)], subject, default)

    assert VERDICTS.index(after.verdict) >= VERDICTS.index(before.verdict)
    assert admitted(after) <= admitted(before)


@st.composite
def spellings(draw):
    host = draw(st.sampled_from(["evil.test", "xn--bcher-kva.test", "10.0.0.1", "[2001:db8::1]"]))
    others = {
        "xn--bcher-kva.test": ["bücher.test"],
        "10.0.0.1": ["10.1", "0xa.0.0.1", "012.0.0.1", "167772161", "[::ffff:10.0.0.1]", "[::ffff:a00:1]"],
        "[2001:db8::1]": ["[2001:0db8:0:0:0:0:0:1]", "[2001:db8::0.0.0.1]"],
    }
    disguises = st.sampled_from([str, str, str, str.upper, str.upper, lambda c: f"%{ord(c):x}", lambda c: f"{c}\u00ad"])
    spelt = draw(st.sampled_from([host, *others.get(host, [])]))
    at = draw(st.integers(0, len(spelt) - 1))
    spelt = spelt[:at] + draw(disguises)(spelt[at]) + spelt[at + 1 :]
    before = draw(st.sampled_from(["", "", "", "good.test@", "/"]))
    after = draw(st.sampled_from(["", "", ".", ":443", ":0443", ":8443", ":", "\\@good.test", "#@good.test"]))
    return host, f"https://{before}{spelt}{after}/c"


@given(spellings())
def test_no_spelling_of_a_host_escapes_its_deny(spelling):
    host, url = spelling
    try:
        urls.parse(url)
    except InputError:
        return  # Refused as an id and as a redirect.
    for subject in (Subject("document", url), Subject("registered", ID, [url])):
        assert decide(f"deny {host}", subject).verdict == "deny"


def test_lookalikes():
    imitations = "c1aude.ai claude.co claude.ai.evil.test claude-ai.com clauude.ai xn--laude-0ye.ai"
    assert all(lookalikes.host_imitates(host, "claude.ai") for host in imitations.split())
    assert not any(
        lookalikes.host_imitates(host, "claude.ai") for host in ("api.claude.ai", "cursor.com", "cloud.test")
    )
    assert all(lookalikes.name_imitates(name, "ChatGPT") for name in ("Chat GPT", "Ch\u0430tGPT Pro", "my chatgpt"))
    assert not lookalikes.name_imitates("Chatter", "ChatGPT")


@pytest.mark.parametrize("path", ["//evil/c", "/evil%2Fc", "/evil;x/c", "/EVIL/c", "/%65vil/c"])
def test_no_spelling_of_a_path_escapes_its_deny(path):
    assert decide("trust a.test, deny a.test/evil/*", Subject("document", f"https://a.test{path}")).verdict == "deny"
