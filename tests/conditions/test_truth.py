"""What each condition comes to for each value: true, false or doubtful. The judge is asked, as a guard asks it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from authsrv.protocol import jsontext
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import conditions, tools
from authsrv.protocol.mcp.judge import Judge
from authsrv.protocol.mcp.targets import Target
from authsrv.protocol.mcp.tool_rules import Asker, Rulebook, ToolRule
from tests.conditions.conftest import TEXT, TEXTS

DOUBT = None
TOOL = Target("tool", "t")
ASKER = Asker(frozenset(), "app", subject="u1", organization="acme")
SCHEMA = {
    "type": "object",
    "$defs": {"Edit": {"type": "object", "properties": {"file": TEXT, "inner": {"$ref": "#/$defs/Edit"}}}},
    "properties": {
        "text": TEXT,
        "texts": TEXTS,
        "optional": {"anyOf": [TEXT, {"type": "null"}]},
        "by_index": {"$ref": "#/properties/optional/anyOf/0"},
        "number": {"type": "number"},
        "flag": {"type": "boolean"},
        "anything": {},
        "anything_or_null": {"anyOf": [{}, {"type": "null"}]},
        "edit": {"$ref": "#/$defs/Edit"},
        "edits": {"type": "array", "items": {"$ref": "#/$defs/Edit"}},
    },
}
KNOWN = {"t": tools.KnownTool("write", "write", "", arguments=tools.declared_arguments([{"inputSchema": SCHEMA}]))}


def verdict(rules, default, arguments, asker=ASKER):
    given = jsontext.loads((arguments if isinstance(arguments, str) else json.dumps(arguments)).encode(), exact=True)
    judge = Judge(Rulebook(default=default, rules=tuple(rules), tools=KNOWN))
    return judge.decide(TOOL, asker, arguments=given).verdict


def truth(typed, arguments, asker=ASKER):
    """Found from the verdicts under each way of writing a rule, which must agree."""
    written = conditions.parse_all([typed])

    def passes(of_rule, default, kind):
        return verdict([ToolRule("1", "t", of_rule, **{kind: written})], default, arguments, asker) == "allow"

    is_true = passes("allow", "deny", "when")
    is_false = passes("allow", "deny", "unless")
    assert passes("deny", "allow", "unless") == passes("ask", "allow", "unless") == is_true
    assert passes("deny", "allow", "when") == passes("ask", "allow", "when") == is_false
    assert not (is_true and is_false)
    return DOUBT if is_true == is_false else is_true


def cases(condition, argument, true=(), false=(), doubtful=()):
    groups = ((true, True), (false, False), (doubtful, DOUBT))
    return [(condition, {argument: value}, expected) for values, expected in groups for value in values]


CASES = [
    *cases(
        "text = main",
        "text",
        true=["main"],
        false=["dev", "mainline", "[urgent] main"],
        doubtful=[
            "",
            "MAIN",
            " main",
            "ｍain",  # noqa: RUF001
            "main\n",
            "ma\u200bin",
            None,
            7,
            True,
            ["main"],
            {},
            '["main"]',
            '"main"',
        ],
    ),
    *cases("text in main, release", "text", true=["main", "release"], false=["main,release"], doubtful=["Release"]),
    *cases("optional = x", "optional", true=["x"], false=["y"], doubtful=["null", None]),
    *cases("text = 5", "text", true=["5"], false=["6", "05"], doubtful=[5]),
    *cases("number = 5", "number", true=[5, 5.0], false=[6], doubtful=["5", "6", True]),
    *cases("anything = 5", "anything", true=[5, "5", [5]], false=[6], doubtful=["05", [5, 6], [[5]]]),
    *cases("flag = true", "flag", true=[True], false=[False], doubtful=["true", "yes", 1, 0]),
    *cases("text = {user_id}", "text", true=["u1"], false=["u2", "{user_id}"]),
    *cases(
        "texts = a",
        "texts",
        true=[["a"], ["a", "a"]],
        false=[["b", "c"]],
        doubtful=[["a", "b"], [], "a", '["a"]', ["a", None], ["a", 1], [["a"]], ["b"] * 1001, ["b" * 4000] * 20],
    ),
    *cases(
        "text like feature/*",
        "text",
        true=["feature/x", "feature/a/b", "feature/"],
        false=["main", "my-feature/x"],
        doubtful=["Feature/x", "feature/x:main", "feature/x main", "feature/../main", "feature/" + "x" * 5000],
    ),
    *cases("text like 'v?.*-[rc]'", "text", true=["v1.2-[rc]"], false=["v1x2-[rc]", "v1.2-r"]),
    *cases("text like *a*a*a*a*a*a*a*a*a*b", "text", false=["a" * 4000]),
    *cases(
        "text like /public/*",
        "text",
        true=["/public/a"],
        false=["/private/a"],
        doubtful=["//public/a", "/./public/a", "/public/%2e%2e/a", "public/a"],
    ),
    *cases(
        "text like config/secrets/*",
        "text",
        true=["config/secrets/a"],
        false=["config/public/a"],
        doubtful=["./config/secrets/a", "config//secrets/a", "config\\secrets\\a", "/config/secrets/a"],
    ),
    *cases(
        r"text like C:\secrets\*",
        "text",
        true=[r"C:\secrets\a"],
        false=[r"C:\public\a"],
        doubtful=["C:/secrets/a", r"C:\secrets.\a", r"\\?\C:\secrets\a"],
    ),
    *cases("text like config/secrets/*", "text", doubtful=[" ./config/secrets/a", "config/. /secrets/a"]),
    *cases(r"text like C:\secrets\*", "text", doubtful=[r" \\?\C:\secrets\a", r"\??\C:\secrets\a"]),
    *cases("text like *.env", "text", false=["self::$name"], doubtful=[".env::$DATA"]),
    *cases(
        "text like *password*",
        "text",
        false=["return self::$data;", "Config::$dataDir", "cp -r dist/ .", "See https://example.com/ ."],
    ),
    *cases(
        "text like public/*",
        "text",
        true=["public/a..b", "public/it's"],
        doubtful=["public/..'", 'public/.."', "public/..%20/a", "public/\uff0e\uff0e/a", "public/..\uff0fa"],
    ),
    *cases(
        "text like config/secrets/*",
        "text",
        doubtful=[
            "config/x/\u2025/secrets/a",
            "config/x/ ../secrets/a",
            "config/ /secrets/a",
            "config/ ./secrets/a",
            "config/. ./secrets/a",
            "'config/secrets/a'",
            "'../app/config/secrets/a'",
        ],
    ),
    *cases(
        r"text like C:\secrets\*",
        "text",
        doubtful=[r"C:\secrets::$INDEX_ALLOCATION\a", r"C:\secrets:$I30:$INDEX_ALLOCATION\a"],
    ),
    *cases("text under /projects/secret", "text", false=["/projects/it's"], doubtful=["/projects/'", "/projects/.'"]),
    *cases(r"text like \\*", "text", true=[r"\\host\a"], false=[r"docs\a", "docs/a"], doubtful=[r"\/host\a"]),
    *cases(r"text like *\*\*", "text", true=[r"a\b\c"], false=[r"a\b"], doubtful=[r"a\b/c"]),
    *cases("text like */secrets/*", "text", true=["a/secrets/b"], doubtful=[r"\secrets\a", "secrets/a"]),
    *cases("text like */secrets/*", "text", doubtful=["secrets/...", "secrets/'"]),
    *cases("text like */secret.txt", "text", false=["a/no-secret.txt"], doubtful=["\\secret.txt\\", "a/secret.txt."]),
    *cases("text like */*", "text", true=["a/b"], false=["a"], doubtful=[r"a\b"]),
    *cases(r"text like *\*", "text", true=[r"a\b"], false=["docs/a.txt"]),
    *cases("text like *//*", "text", true=["a//b"], false=["docs/a.txt"], doubtful=[r"a/\b"]),
    *cases("text like s3://b/secret/*", "text", true=["s3://b/secret/a"], doubtful=["s3://b//secret/a"]),
    *cases("anything_or_null = auto", "anything_or_null", true=["auto"], false=["manual"]),
    *cases("text like *.env", "text", true=["a/.env"], false=["a.txt"], doubtful=["/a/.env/.", "a/.env/", "a%2eenv"]),
    *cases("text = é", "text", true=["é"], doubtful=["e\u0301", "a" + "\u0301\u0316" * 16]),
    *cases("number > 500", "number", true=[501, 500.01], false=[500, -1000], doubtful=["501", "5", True, [5]]),
    *cases("number <= 0.1", "number", true=[0.1, 0], false=[0.2, 10**30]),
    *cases(
        "text under /projects/public",
        "text",
        true=["/projects/public", "/projects/public/", "/projects/public/a b/é.txt", "/projects/public/[id]/.env"],
        false=["/projects/public-not", "/projects/publicity/a", "/projects/private", "/etc/passwd"],
        doubtful=[
            *("/", "/projects", "/projects/", "/PROJECTS/public/a", "/projects/public./a", "/projects/*/a", "/**"),
            *("projects/public", "~/a", "", " /projects/public", "/projects/public/a ", '/projects/public"'),
            *("/projects/public/../private", "/projects/public/..", "/projects/./public", "/projects//public"),
            *("/projects/public/%2e%2e/private", "/projects/public/%252e", "/projects/public/..%2fprivate"),
            *("/projects/public/..\\private", "/projects/public/．．/private", "/projects/public/‥/private"),  # noqa: RUF001
            *("/projects/public/e\u0301", "/projects/public/a\0", "/projects/public/a /etc/passwd"),
            *("/projects/public/.{.,}/a", "/projects/public/[.][.]/a", "/projects/public/.*/a", "/{a,projects/public}"),
            *("/projects/public/$HOME", "/projects/public/{..,a}/private", "file:///projects/public/a"),
        ],
    ),
    *cases("text under /a, /home/{user_id}", "text", true=["/a/x", "/home/u1/x"], false=["/home/u2", "/home/u11"]),
    *cases("text under /", "text", true=["/", "/etc"], doubtful=["etc"]),
    *cases(
        "text host docs.example.com",
        "text",
        true=["https://docs.example.com", "http://docs.example.com:8080/a?b=c@d#e"],
        false=["https://docs.example.com.evil.test/", "https://evil.test/docs.example.com", "https://example.com"],
        doubtful=[
            *("https://docs.example.com@evil.test/", "https://evil.test@docs.example.com/", "docs.example.com"),
            *("https://docs.example.com\\@evil.test", "https://docs.example.com/\\evil", "https://DOCS.example.com"),
            *("https://docs.example.com./", "https://docs%2eexample.com", "https://docs。example.com"),
            *("file://docs.example.com/etc", "https://docs.example.com/a,https://evil.test", "//docs.example.com"),
            *("https://docs.example.com/ evil.test", "http://0x7f.1/", "http://2130706433/", "http://[::1]/"),
        ],
    ),
    *cases(
        "text host *.example.com",
        "text",
        true=["https://a.example.com", "https://a.b.example.com/"],
        false=["https://example.com", "https://notexample.com", "http://192.0.2.1/"],
    ),
    *cases(
        "text domain example.com",
        "text",
        true=["ann@example.com", "Ann.O'Neil+x@example.com"],
        false=["ann@example.com.evil.test", "ann@sub.example.com", "example.com@evil.test"],
        doubtful=[
            *("ann@example.com, eve@evil.test", "eve@evil.test;ann@example.com", "eve@evil.test ann@example.com"),
            *("Ann <ann@example.com>", "eve%evil.test@example.com", '"eve@evil.test"@example.com', "ann@EXAMPLE.com"),
            *("ann@example.com\r\nBcc: eve@evil.test", "ann"),
        ],
    ),
    *cases("edit.file = a", "edit", true=[{"file": "a"}], doubtful=[{}, '{"file": "a"}', {"file": "a", "File": "b"}]),
    *cases("edit.inner.file = a", "edit", true=[{"inner": {"file": "a"}}], false=[{"inner": {"file": "b"}}]),
    *cases("edits.file = a", "edits", true=[[{"file": "a"}] * 2], doubtful=[[{"file": "a"}, {"file": "b"}], [{}]]),
    ("text = a", {}, DOUBT),
    ("text = a", {"text": "a", "other": 1}, True),
    *(("text = a", {"text": "a", key: "b"}, DOUBT) for key in ("Text", "te_xt", "text\0x", "t" + "_" * 2000 + "ext")),
    ("edit.file = a", {"edit": {"file": "a"}, "edit.file": "b"}, DOUBT),
    ("text|texts = a", {"text": "a", "texts": ["a"]}, True),
    ("text|texts = a", {"text": "a", "texts": ["b"]}, DOUBT),
    ("text|texts = a", {"text": "a"}, DOUBT),
    ("undeclared = a", {"undeclared": "a"}, DOUBT),
    ("undeclared|texts = a", {"undeclared": "a"}, DOUBT),
    ("undeclared|texts = a", {"undeclared": "b", "texts": ["a"]}, DOUBT),
    ("undeclared|texts = a", {"texts": ["a"]}, True),
    ("undeclared|texts = a", {"Undeclared": "b", "texts": ["a"]}, DOUBT),
    ("text|anything.inner = a", {"text": "a", "anything": {"inner": "b"}}, DOUBT),
    ("by_index = a", {"by_index": "a"}, True),
    ("by_index = 5", {"by_index": 5}, DOUBT),
    ("number > 500", '{"number": 500.00000000000000000001}', DOUBT),
    ("number < 500", '{"number": 499.99999999999999999999}', DOUBT),
    ("number > 500", '{"number": 5.01e2}', True),
    ("number > 500", '{"number": 1e400}', True),
    ("number > 0", '{"number": 1e-400}', DOUBT),
    ("number > 0", '{"number": -0}', False),
    ("number > 500", '{"number": 1e99999999999999999999}', DOUBT),
    ("number > 500", '{"number": ' + "9" * 5000 + "}", DOUBT),
    ("number = 9007199254740993", {"number": 9007199254740992}, DOUBT),
    ("number = 9007199254740993", {"number": 9007199254740993}, True),
]


def test_each_value_is_true_false_or_doubtful():
    wrong = [
        (condition, str(arguments)[:100], found)
        for condition, arguments, expected in CASES
        if (found := truth(condition, arguments)) is not expected
    ]

    assert wrong == []


@pytest.mark.parametrize(
    ("condition", "organization", "value", "expected"),
    [
        ("text under /data/{organization}", "acme", "/data/acme/a", True),
        ("text under /data/{organization}", "", "/data/acme/a", DOUBT),
        ("text under /data/{organization}", "acme/a", "/data/acme/a", DOUBT),
        ("text under /data/{organization}", "*", "/data/acme/a", False),
        ("text like {organization}-*", "*", "acme-a", False),
        ("text like {organization}-*", "a?", "ab-a", False),
        ("text host {organization}.example.com", "*", "https://a.example.com", False),
        ("text = {user_id}{organization}", "{user_id}", "u1u1", False),
    ],
)
def test_a_placeholder_is_put_in_as_plain_text(condition, organization, value, expected):
    assert truth(condition, {"text": value}, ASKER._replace(organization=organization)) is expected


def test_a_doubtful_ask_never_lifts_a_default_of_deny():
    rules = [ToolRule("1", "t", "ask", when=("number > 500",))]

    assert [verdict(rules, "deny", {"number": value}) for value in (501, 500, "501")] == ["ask", "deny", "deny"]


def test_a_condition_of_a_later_release_is_in_doubt():
    assert verdict([ToolRule("1", "t", "deny", unless=("text resembles a",))], "allow", {"text": "a"}) == "deny"


def test_a_schema_with_too_many_arguments_declares_none():
    assert tools.declared_arguments([{"inputSchema": {"properties": {f"a{n}": TEXT for n in range(101)}}}]) == {}


CONDITIONS = ["text = a", "text like a*", "texts in a,b", "text|texts = a", "number > 5", "number = 5", "flag = true"]
some_conditions = st.lists(st.sampled_from(CONDITIONS), max_size=2).map(tuple)
rule_lists = st.lists(
    st.builds(
        ToolRule,
        id=st.uuids().map(str),
        pattern=st.sampled_from(["t", "*"]),
        verdict=st.sampled_from(["allow", "ask", "deny"]),
        when=some_conditions,
        unless=some_conditions,
    ),
    max_size=4,
)
defaults = st.sampled_from(["allow", "ask", "deny"])
clean_arguments = st.fixed_dictionaries(
    {
        "text": st.sampled_from(["a", "ab", "c"]),
        "texts": st.lists(st.sampled_from(["a", "b", "c"]), min_size=1, max_size=2),
        "number": st.integers(4, 6),
        "flag": st.booleans(),
    }
)
DOUBTS = [
    lambda name, value: {},
    lambda name, value: {name: None},
    lambda name, value: {name: []},
    lambda name, value: {name: [[value]]},
    lambda name, value: {name: json.dumps([value])},
    lambda name, value: {name: value, name.upper(): value},
]


@given(rule_lists, defaults, clean_arguments, st.sampled_from(["text", "texts", "number", "flag"]))
def test_making_a_value_doubtful_never_loosens_a_verdict(rules, default, arguments, name):
    strictness = ["allow", "ask", "deny"].index
    others = {key: value for key, value in arguments.items() if key != name}
    before = verdict(rules, default, arguments)

    for make_doubtful in DOUBTS:
        assert strictness(verdict(rules, default, others | make_doubtful(name, arguments[name]))) >= strictness(before)


@given(rule_lists, defaults, clean_arguments)
def test_a_tool_is_hidden_only_if_no_arguments_get_it_through(rules, default, arguments):
    is_listed = Judge(Rulebook(default=default, rules=tuple(rules), tools=KNOWN)).decide_at_best(TOOL, ASKER).allowed

    assert is_listed or verdict(rules, default, arguments) == "deny"


@pytest.mark.parametrize(
    ("typed", "stored"),
    [
        ("amount>500", "amount > 500"),
        ("  amount ≥ 0.5 ", "amount >= 0.5"),
        ('branch == "main"', "branch = main"),
        ("branch\xa0=\xa0“main”", "branch = main"),
        ("branch IN (main, release)", "branch in main,release"),
        ("path | paths  under /My Files/", "path|paths under /My Files"),
        ("to domain @Example.com", "to domain example.com"),
        ("title = 'a, b and c'", 'title = "a, b and c"'),
        ("glob = '*'", 'glob = "*"'),
        ("note = ''", 'note = ""'),
    ],
)
def test_a_condition_is_read_as_people_type_it(typed, stored):
    assert conditions.parse_all([typed]) == conditions.parse_all([stored]) == (stored,)


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("amount", "an operator and a value"),
        ("amount >", "an operator and a value"),
        ("amount > 1,000", "no comma"),
        ("amount > $5", "write a number"),
        ("branch != main", "--unless"),
        ("branch is main", "is not one of"),
        ("branch = main,dev", "write in"),
        ("branch = feature/*", "write like"),
        ("branch = main or branch = dev", "by itself"),
        ("branch = 'main", "not closed"),
        ("path under projects", "whole folder"),
        ("path under /a/*", "whole folder"),
        ("path under /home/{user}", "not a placeholder"),
        ("url host https://example.com", "no scheme"),
        ("branch in main|release", "put commas"),
        ("branch in main release", "put commas"),
        ("branch =~ main", "no regular expressions"),
        ("name like v[0-9]*", "no regular expressions"),
        ("name like *.{env,pem}", "not a placeholder"),
        ("url like https://*.example.com/*", "write host"),
        ("a..b = c", "not an argument's name"),
        ("a = b\nc", "one line"),
    ],
)
def test_a_mistake_is_refused_with_advice(typed, advice):
    with pytest.raises(InputError, match=advice):
        conditions.parse(typed)
