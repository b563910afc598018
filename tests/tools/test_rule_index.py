"""The index may only spare work: a decision must be what trying every rule would give."""

import random

import pytest

from authsrv.protocol.mcp import tools
from authsrv.protocol.mcp.judge import MAX_URI, Judge
from authsrv.protocol.mcp.rule_index import RuleIndex
from authsrv.protocol.mcp.targets import Target
from authsrv.protocol.mcp.tool_rules import Asker, Rulebook, ToolRule
from authsrv.protocol.mcp.tools import KnownTool
from tests.support.guarded import call, rpc
from tests.support.sdk import messages
from tests.support.tools import add_rule

ASKER = Asker(frozenset(["staff"]), "app")
WORDS = ["get", "Delete", "note", "Straße", "İ", "\u017fx", "a", "_", "-", "[", "41", "resource:", "0123456789ab_"]
URI_PARTS = [
    "notes",
    "Private",
    "/",
    "//",
    "\\",
    "%41",
    "41",
    "%2F",
    "%2541",
    "é",
    "%C3%A9",
    "?a=1",
    "&b=2",
    "#x",
    ":80",
]


def text(chance, parts):
    return "".join(chance.choices(parts, k=chance.randint(1, 4)))


def made_up_rule(chance, number):
    pattern = chance.choice(
        [
            text(chance, [*WORDS, "*", "*", "?"]),
            "prompt:" + text(chance, [*WORDS, "*"]),
            "resource:" + chance.choice(["", "*", "http://host"]) + text(chance, [*URI_PARTS, "*", "*", "{id}"]),
            chance.choice(["*", "class:read", "class:write"]),
        ]
    )
    groups = chance.choice([(), ("staff",), ("interns",)])
    return ToolRule(str(number), pattern, chance.choice(["allow", "deny"]), groups)


def made_up_target(chance):
    if chance.random() < 0.4:
        return Target("resource", chance.choice(["", "http://host", "HTTP://host:80"]) + text(chance, URI_PARTS))
    name = text(chance, WORDS)
    return Target(chance.choice(["tool", "tool", "prompt"]), chance.choice([name, name.upper(), f"{name}\0get"]))


@pytest.mark.parametrize("seed", range(3))
def test_the_index_finds_every_rule_that_matches(seed):
    chance = random.Random(seed)
    rules = tuple(made_up_rule(chance, number) for number in range(400))
    known = {text(chance, WORDS): KnownTool("write", "write", "") for _ in range(100)}
    judge = Judge(Rulebook(rules=rules, tools=known))

    for target in (made_up_target(chance) for _ in range(400)):
        matcher = judge._matcher(target)
        by_trying_all = [rule for rule in rules if rule.applies_to(ASKER) and matcher.matches(rule)]
        assert judge.matching_rules(target, ASKER) == by_trying_all, target

    matchers = [judge._matcher(Target("tool", name)) for name in known]
    for rule in rules:
        matches_none = not any(matcher.matches(rule) for matcher in matchers)
        assert judge.misses_every_tool(rule) == (rule.is_for_tools and matches_none), rule


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        ("tool_{}", "tool_1234"),
        ("area{}_*", "area1234_list"),
        ("*_part{}_*", "get_part1234_now"),
        ("resource:notes://team{}/*", "resource:notes://team1234/a"),
    ],
)
def test_among_2000_rules_only_a_few_are_tried(pattern, name):
    rules = [ToolRule(str(number), pattern.format(number), "deny") for number in range(2000)]

    candidates = RuleIndex(rules).candidates(Target.parse(name), ASKER)

    assert [rule.id for rule in candidates] == ["1", "12", "123", "1234"]


async def test_a_name_past_the_limit_is_refused_unread(world, server, token):
    add_rule(world, "*", "allow")
    add_rule(world, "resource:notes://private/*", "deny")

    assert await server.runs(token, "x" * tools.MAX_NAME)
    assert "at most 200 characters" in await server.refusal(token, "x" * (tools.MAX_NAME + 1))
    assert await server.reaches(token, "resources/read", uri="notes://".ljust(MAX_URI, "x"))
    assert not await server.reaches(token, "resources/read", uri="notes://".ljust(MAX_URI + 1, "x"))
    batch = [call("x" * 8000) | {"id": number} for number in range(100)]
    assert all(reply["result"]["isError"] for reply in (await server.call(token, batch)).json())


async def test_subscriptions_are_limited_in_their_total_length(world, server, token):
    add_rule(world, "resource:notes://private/*", "deny")
    uris = [f"notes://{number}".ljust(MAX_URI, "x") for number in range(101)]

    listen = rpc("subscriptions/listen", notifications={"resourceSubscriptions": uris})

    assert "200,000 characters in all" in messages(await server.call(token, listen))[-1]["error"]["message"]
