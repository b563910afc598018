import tomllib

import jsonschema
import pytest

from authsrv.server.core.db.models import AuditEntry
from tests.support.apps import CALLBACK, refusal
from tests.support.world import RESOURCE, World

PERSIAN = "نیک\u200cبخت"
FILE = f"""
[policy]
default = "review"
review_changes = true

[[group]]
name = "Eng"
description = "Café \\"staff\\""

[[resource]]
url = "https://b.test/mcp/"
scopes = {{ write = "Write", read = "" }}
default_scopes = ["read"]
scope_groups = {{ write = ["eng"] }}
is_default = true

[[client]]
name = "Wiki"
redirect_uris = ["{CALLBACK}"]
resources = ["https://b.test/mcp"]
refresh = false

[[rule]]
pattern = "HTTPS://App.test/"
verdict = "trust"
resources = ["https://b.test/mcp/"]
expires = 2099-01-01
"""


@pytest.fixture
def apply(cli, tmp_path):
    def run(text, *flags, encoding="utf-8", fails=False):
        (tmp_path / "authsrv-config.toml").write_bytes(text.encode(encoding))
        return (cli.fails if fails else cli)("apply", tmp_path / "authsrv-config.toml", *flags)

    return run


async def test_export_then_apply_to_an_empty_server_gives_the_same_text(world, cli, apply, stack, new_database):
    secrets = apply(FILE, "--json")["secrets"]
    exported = cli("export")
    empty = (await World.start(stack, **new_database())).api()

    assert (await empty.post("/configuration/apply", json={"toml": exported})).status_code == 200

    assert (await empty.get("/configuration")).json()["toml"] == exported
    assert len(secrets) == 2
    assert [secret for secret in secrets.values() if secret in exported] == []
    schema = (await world.http.get("/configuration.schema.json")).json()
    assert jsonschema.validators.validator_for(schema) is jsonschema.Draft202012Validator
    jsonschema.validate(tomllib.loads(exported), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"rule": [{"pattern": "a.test"}]}, schema)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
async def test_a_dry_run_shows_the_difference_and_a_second_apply_finds_none(world, apply, encoding):
    saved = FILE.replace("\n", "\r\n")
    before = world.dump()

    preview = apply(saved, "--dry-run", encoding=encoding)
    assert world.dump() == before
    for line in ("~ policy: default: 'allow' → 'review'", "+ group eng", "+ rule trust app.test", "kept: 1 item"):
        assert line in preview

    apply(saved, encoding=encoding)
    entries = len(world.rows(AuditEntry))
    assert "No differences" in apply(saved, encoding=encoding)
    assert len(world.rows(AuditEntry)) == entries


async def test_only_prune_removes(cli, apply, client, alice):
    tokens = await client.connect(alice)
    file = '[[group]]\nname = "eng"'

    apply(file)
    assert (await client.refresh(tokens)).status_code == 200
    pruned = apply(file, "--prune")

    assert f"- resource {RESOURCE}" in pruned
    assert "ends 1 grant of 1 user" in pruned
    assert refusal(await client.refresh(tokens)) == (400, "invalid_grant")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("verdict =", "verdcit =", "rule 1, verdcit: there is no such key. Did you mean verdict?"),
        ("[[rule]]", "[[rules]]", "Did you mean rule?"),
        ('"trust"', '"trsut"', "rule 1: 'trsut' is not one of"),
        ('"HTTPS://App.test/"', '"*.com"', "rule 1: '*.com' cannot be a pattern"),
        ('["read"]', '"read"', "resource 1, default_scopes"),
        ('"review"', '"maybe"', "policy, default"),
        ('["https://b.test/mcp"]', '["https://c.test"]', "client 1: there is no resource"),
        ("[[client]]", '[[resource]]\nurl = "https://B.test/mcp"\n[[client]]', "resource 2: it repeats"),
        ("refresh = false", "refresh = no", "line 21"),
        ("refresh = false", "a" + ".a" * 20_000 + " = 1", "line 21 has a key of more than 20 dotted parts"),
        ("refresh = false", "x = {" + '"a" . ' * 2000 + "a = 1}", "more than 20 dotted parts"),
        ("refresh = false", "refresh = " + "1" * 5000, "is not valid TOML"),
        (FILE, "", "is empty"),
    ],
    ids=lambda value: value[:12],
)
async def test_a_wrong_file_is_refused_whole_naming_the_key(world, apply, old, new, message):
    before = world.dump()

    assert message in apply(FILE.replace(old, new), "--prune", fails=True)
    assert world.dump() == before


async def test_a_past_expiry_ends_the_rule_and_an_export_outlives_a_resource(cli, apply):
    apply(FILE)
    assert "- rule trust app.test" in apply(FILE.replace("2099", "2001"))

    cli("resource", "remove", "https://b.test/mcp")
    assert "No differences" in apply(cli("export"))


async def test_a_choice_is_read_in_any_case(cli, apply):
    apply(
        FILE.replace('"review"', '" Review"\nregistration = "OFF"').replace("is_default = true", 'algorithm = "rs256"')
    )

    exported = tomllib.loads(cli("export"))
    assert exported["policy"].items() >= {"default": "review", "registration": "off"}.items()
    assert exported["resource"][0]["algorithm"] == "RS256"


@pytest.mark.parametrize(
    ("typed", "stored"),
    [
        (PERSIAN, PERSIAN),
        ("👩\u200d💻 and ❤\ufe0f\u200d🔥", "👩\u200d💻 and ❤\ufe0f\u200d🔥"),
        ("Cl\u200daude \u202egnp.exe\u2066", "Claude gnp.exe"),
        ("👩" + "\u200d" * 5, "👩\u200d"),
    ],
)
async def test_joiners_that_spell_something_are_kept(cli, apply, typed, stored):
    apply(FILE.replace("Wiki", typed).replace('Café \\"staff\\"', typed))

    exported = tomllib.loads(cli("export"))
    assert exported["client"][0]["name"] == stored
    assert exported["group"][0]["description"] == stored


def test_a_joiner_does_not_make_another_user(cli):
    assert cli("user", "add", PERSIAN, "--json")["name"] == PERSIAN
    assert "already a user" in cli.fails("user", "add", PERSIAN.replace("\u200c", ""))
