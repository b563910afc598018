"""What a file or a `change` request leaves out returns to its default, unless that would loosen a protection."""

import pytest

from authsrv.server.core.db.models import ToolRuleRow
from tests.support.apps import CALLBACK
from tests.support.console import post
from tests.support.tools import add_rule
from tests.support.world import RESOURCE

BARE = f'[[resource]]\nurl = "{RESOURCE}"\nscopes = {{ "notes:read" = "" }}\n'
LIMITS = {
    "groups": (["eng"], []),
    "scope_groups": ({"notes:read": ["eng"]}, {}),
    "default_verdict": ("review", ""),
    "second_factor": (True, False),
    "require_dpop": (True, False),
    "tool_changes": ("review", "accept"),
    "tool_default": ("ask", "allow"),
}


async def apply(api, toml, prune=False):
    """The error, in lower case. It is empty if the file was applied."""
    return (
        (await api.post("/configuration/apply", json={"toml": toml, "prune": prune}))
        .json()
        .get("error_description", "")
        .lower()
    )


@pytest.mark.parametrize("name", LIMITS)
async def test_a_resources_limit_is_lifted_only_by_writing_it_out(api, cli, name):
    strict, loose = LIMITS[name]
    await post(api, "resources/set", url=RESOURCE, **{name: strict})
    before = cli("export")
    change = {"url": RESOURCE, "scopes": {"notes:read": ""}}

    assert f"resource 1: leaving out {name} (now " in await apply(api, BARE)
    assert f"leaving out {name}" in (await api.post("/resources/change", json=change)).text.lower()
    assert cli("export") == before
    assert await apply(api, before) == ""

    await post(api, "resources/change", **change, **{name: loose})
    assert f"\n{name} =" not in cli("export").partition("[[resource]]")[2]


async def test_any_other_setting_returns_to_its_default(api, cli):
    await post(
        api, "resources/set", url=RESOURCE, name="Notes", tick_all=True, pass_email=True, default_verdict="trust"
    )
    await post(api, "users/set", name="alice", display_name="Alice", groups=["chess"])

    assert await apply(api, BARE) == ""
    await post(api, "users/change", name="alice")

    [resource] = cli("resource", "list", "--json")
    [user] = cli("user", "list", "--json")
    assert [resource[name] for name in ("name", "tick_all", "pass_email", "default_verdict")] == [
        "",
        False,
        False,
        None,
    ]
    assert (user["display_name"], user["groups"]) == ("", [])


async def test_other_kinds_refuse_likewise(world, api):
    client = await post(api, "clients", name="Wiki", redirect_uris=[CALLBACK], resources=[RESOURCE])
    rule = await post(api, "rules", pattern="app.test", verdict="allow", expires="30d")
    await post(api, "api-keys", name="deploy", expires="30d")
    await post(api, "policy/set", registration="off")
    await post(api, "users/set", name="alice", groups=["interns"])
    tool_rule = add_rule(world, "pay", "ask", groups=["interns"], passkey=True)
    requests = {
        "resources": ("clients", {"client_id": client["id"], "name": "Wiki", "redirect_uris": [CALLBACK]}),
        "expires": ("rules", {"id": rule["id"], "pattern": "app.test", "verdict": "allow"}),
        "expires (": ("api-keys", {"name": "deploy"}),
        "registration": ("policy", {}),
        "groups": ("users", {"name": "alice"}),
        "passkey": ("tool-rules", {"id": tool_rule, "url": RESOURCE, "pattern": "pay", "verdict": "ask", "groups": []}),
    }

    for name, (kind, body) in requests.items():
        assert f"leaving out {name}" in (await api.post(f"/{kind}/change", json=body)).text.lower()


async def test_a_table_that_is_left_out_is_pruned_unless_it_protects(world, api, cli):
    await post(api, "groups", name="chess")
    await post(api, "policy/set", default="deny")
    await post(api, "rules", pattern="evil.test", verdict="deny")
    add_rule(world, "delete_*", "deny")
    add_rule(world, "read_*", "allow")
    top = ""
    assert await apply(api, BARE) == ""

    for named, line in [
        ("policy: leaving out default", 'policy = { default = "allow" }'),
        ("pruning the rule deny evil.test", "rule = []"),
        ("pruning the tool_rule deny delete_*", "tool_rule = []"),
    ]:
        assert named in await apply(api, top + BARE, prune=True)
        assert len(world.rows(ToolRuleRow)) == 2
        top += f"{line}\n"

    assert await apply(api, top + BARE, prune=True) == ""
    assert world.rows(ToolRuleRow) == cli("group", "list", "--json") == cli("policy", "list", "--json") == []


async def test_an_app_with_its_own_login_is_never_pruned(api):
    await post(api, "providers", name="shop", app="https://shop.test/mcp-login")

    assert "would delete all of its users" in await apply(api, f"provider = []\n{BARE}", prune=True)


@pytest.mark.parametrize("prune", [False, True])
@pytest.mark.parametrize(
    ("entry", "limit", "lifted"),
    [
        (f'[[tool_rule]]\nurl = "{RESOURCE}"\npattern = "pay"\nverdict = "ask"\n', "passkey", "false"),
        (f'[[tool_rule]]\nurl = "{RESOURCE}"\npattern = "export"\nverdict = "allow"\n', "groups", "[]"),
        ('[[rule]]\npattern = "app.test"\nverdict = "allow"\n', "resources", "[]"),
    ],
)
async def test_a_rule_is_not_widened_by_leaving_its_limit_out(world, api, prune, entry, limit, lifted):
    add_rule(world, "pay", "ask", passkey=True)
    add_rule(world, "export", "allow", groups=["eng"])
    await post(api, "rules", pattern="app.test", verdict="allow", resources=[RESOURCE])
    top = "tool_rule = []\n" if "tool_rule" not in entry else ""

    assert f"leaving out {limit}" in await apply(api, top + BARE + entry, prune)
    assert await apply(api, f"{top}{BARE}{entry}{limit} = {lifted}\n", prune) == ""


async def test_admins_only_together_with_groups_is_refused(api):
    await post(api, "resources/set", url=RESOURCE, admins_only=True)
    both = {"url": RESOURCE, "admins_only": True, "groups": ["eng"]}

    assert "contradict" in await apply(api, BARE + 'admins_only = true\ngroups = ["eng"]\n')
    assert "contradict" in (await api.post("/resources/change", json=both)).text
