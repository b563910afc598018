"""Every change shows before and after: in the preview, in a dry run, in the API's answer and in the audit log."""

import dataclasses
import json

import pytest

from authsrv.server.core.db.models import AuditEntry, Provider, Service
from authsrv.server.core.records.differences import describe_value
from authsrv.server.manage.catalog import ACTIONS
from authsrv.server.manage.servers.upstream_settings import UpstreamFields
from tests.support.apps import CALLBACK
from tests.support.console import do, open_form, post, shown_once
from tests.support.upstream import rsa_key
from tests.support.world import RESOURCE

SECRET = "n3w-s3cret"
MAIL = "https://mail.test/mcp"
JWKS = json.dumps({"keys": [rsa_key("k").as_dict(private=False)]})
FUTURE = "2099-01-01T00:00:00Z"

# For each kind: what to add, and then its changes in order. A change has several fields where one alone is refused.
KINDS = {
    "groups": ({"name": "eng"}, [{"description": "Engineers"}, {"only": [MAIL]}]),
    "users": (
        {"name": "bob"},
        [{"email": "bob@corp.test"}, {"role": "viewer"}, {"groups": ["eng", "ops"]}, {"display_name": "Bob B."}],
    ),
    "api-keys": ({"name": "deploy"}, [{"role": "admin"}, {"expires": FUTURE}, {"expires": ""}]),
    "webhooks": (
        {"url": "https://hooks.test/a"},
        [
            {"name": "Chat"},
            {"url": f"https://hooks.test/{SECRET}"},
            {"format": "teams"},
            {"allow_private": True},
            {"events": ["tool.*"]},
        ],
    ),
    "resources": (
        {"url": "https://new.test/mcp"},
        [
            {"name": "New"},
            {"description": "A new one"},
            {"short_name": "newer"},
            {"scopes": {"a": "Do a", "b": ""}},
            {"default_scopes": ["a"]},
            {"tick_all": True},
            {"portal": True},
            {"groups": ["eng"]},
            {"scope_groups": {"b": ["eng", "ops"]}},
            {"default_verdict": "review"},
            {"is_default": True},
            {"algorithm": "RS256"},
            {"second_factor": True},
            {"require_dpop": True},
            {"require_dpop": False},
            {"personal_tokens": True},
            {"pass_email": True},
            {"tool_changes": "review"},
            {"tool_default": "deny"},
            {"exchanges": {MAIL: ["mail:read"]}},
            {"groups": []},
            {"admins_only": True},
            {"name": ""},
        ],
    ),
    "clients": (
        {"name": "Wiki", "redirect_uris": [CALLBACK], "jwks_uri": "https://wiki.test/a"},
        [
            {"name": "Renamed"},
            {"redirect_uris": ["https://wiki.test/cb"]},
            {"grants": ["authorization_code", "client_credentials"]},
            {"resources": [MAIL]},
            {"scopes": ["mail:read"]},
            {"refresh": False},
            {"unsafe_without_pkce": True},
            {"jwks_uri": "https://wiki.test/b"},
            {"jwks_uri": "", "jwks": JWKS},
            {"logout_uris": ["https://wiki.test/bye"]},
            {"require_dpop": True},
        ],
    ),
    "rules": (
        {"pattern": "a.test", "verdict": "review"},
        [
            {"pattern": "https://b.test/client.json"},
            {"verdict": "allow"},
            {"resources": [MAIL]},
            {"scopes": ["mail:read"]},
            {"groups": ["eng"]},
            {"note": "Why"},
            {"expires": FUTURE},
            {"approved": True},
            {"grants": ["device_code"]},
        ],
    ),
    "tool-rules": (
        {"url": RESOURCE, "pattern": "delete_*", "verdict": "deny"},
        [
            {"pattern": "class:write"},
            {"verdict": "allow"},
            {"groups": ["eng"]},
            {"except_groups": ["interns"]},
            {"users": ["alice"]},
            {"clients": ["https://b.test/client.json"]},
            {"per_minute": 5},
            {"verdict": "ask"},
            {"approver_groups": ["finance"]},
            {"when": ["amount > 500"]},
            {"unless": ["to domain corp.test"]},
            {"record": ["to"]},
            {"per_day": 50},
            {"remember": "1h"},
            {"vary": ["memo"]},
            {"remember": "", "vary": [], "passkey": True},
        ],
    ),
    "policy": (
        None,
        [
            {"default": "deny"},
            {"registration": "off"},
            {"same_origin_redirects": True},
            {"refuse_loopback_only": True},
            {"review_changes": True},
            {"second_factor_groups": ["eng"]},
            {"pushed_requests": False},
            {"second_factor_admins": True},
        ],
    ),
    "providers": (
        {"name": "corp", "client_id": "id", "client_secret": "old-s3cret", "issuer": "https://idp.test"},
        [
            {"client_id": "other"},
            {"client_secret": SECRET},
            {"preset": "keycloak"},
            {"issuer": "https://idp.test/realms/a", "client_secret": SECRET},
            {"label": "Company"},
            {"join_domains": ["corp.test"]},
            {"join_groups": ["staff"]},
            {"join_everyone": True},
            {"group_map": {"staff": ["eng"]}},
            {"admin_groups": ["it"]},
            {"max_age": "2d"},
            {"trust_mfa": True},
            {"vouch_clients": ["agent"], "vouch_resources": [MAIL]},
            {"groups_claim": "roles"},
            {"scopes": ["openid", "roles"]},
            {"api_url": "https://idp.test/api"},
            {"pass_claims": ["department", "employee.id"]},
            {"pass_claims": []},
            {"scim_claim": "oid"},
            {"allow_private": True},
        ],
    ),
    "services": (
        {"name": "crm", "resources": [RESOURCE], "client_id": "id", "issuer": "https://crm.test"},
        [
            {"resources": [MAIL]},
            {"label": "Customers"},
            {"instructions": "Ask Sales"},
            {"client_id": "other"},
            {"scopes": ["read"]},
            {"issuer": "", "authorize_url": "https://crm.test/a", "token_url": "https://crm.test/t"},
            {"revoke_url": "https://crm.test/r"},
            {"secret_in_body": True},
            {"params": {"audience": "crm"}},
            {"allow_private": True},
            {"preset": "microsoft"},
            {"client_secret": SECRET},
        ],
    ),
    "workloads": (
        {"name": "ci", "issuer": "https://ci.test", "claims": {"sub": ["repo:a/b:c"]}, "resources": [RESOURCE]},
        [
            {"preset": "github-actions"},
            {"issuer": "https://ci2.test"},
            {"claims": {"sub": ["repo:acme/*"]}},
            {"resources": [MAIL]},
            {"scopes": ["mail:read"]},
            {"jwks_uri": "https://ci2.test/keys"},
            {"jwks_uri": "", "jwks": JWKS},
            {"allow_private": True},
        ],
    ),
}
STORED_UPSTREAM_CHANGES = [
    {"upstream": "https://other.test/mcp"},
    {"allow_private": True},
    {"credential_header": "x-api-key"},
    {"identity_headers": True},
    {"timeout": "5m"},
    {"credential": SECRET},
]
SECRET_FIELDS = {
    "providers": "client_secret",
    "resources": "credential",
    "services": "client_secret",
    "webhooks": "url",
}
# `public` and a tool rule's `url` cannot change, and `revoke` is no setting. The service's have their own tests,
# and so have those for an app's own login and for an upstream.
NOT_CHANGED_HERE = {
    "providers": {"app"},
    "resources": {"everyone", "sign_in", "path", *(field.name for field in dataclasses.fields(UpstreamFields))},
    "clients": {"public", "revoke"},
    "services": {"tenant", "api_key", "mcp", "always_register", "accept_issuer", "unsafe_assume_pkce"},
    "tool-rules": {"url"},
}


def as_typed(value):
    if isinstance(value, dict):
        return [f"{name} = {describe_value(member) if member else ''}" for name, member in value.items()]
    if isinstance(value, bool):
        return "yes" if value else ""
    return value


def last_entry(world):
    return max(world.rows(AuditEntry), key=lambda entry: entry.id)


def by_field(changes):
    return {change["field"]: (change["before"], change["after"]) for change in changes}


@pytest.mark.parametrize("path", [path for path, action in ACTIONS.items() if action.current])
async def test_every_field_of_every_kind_shows_in_the_preview_and_the_audit_log(world, root, api, path):
    kind = path.partition("/")[0]
    added, changes = KINDS[kind]
    key = ACTIONS[path].key
    declared = {field.name for field in dataclasses.fields(ACTIONS[path].input)}
    assert {name for change in changes for name in change} == declared - {key} - NOT_CHANGED_HERE.get(kind, set())
    world.add_resource(MAIL, {"mail:read": ""})
    named = {}
    if added:
        outcome = await post(api, kind, **added)
        named = {key: outcome["id"] or added["name"]}

    await assert_each_change_shows(world, root, api, path, named, changes)


async def test_a_stored_upstreams_fields_show_too(world, root, api):
    world.hosts.fail("https://first.test/mcp")
    await post(api, "resources", url="wiki", upstream="https://first.test/mcp")

    await assert_each_change_shows(world, root, api, "resources/change", {"url": "wiki"}, STORED_UPSTREAM_CHANGES)


async def assert_each_change_shows(world, root, api, path, named, changes):
    kind = path.partition("/")[0]
    for change in changes:
        dry_run = await post(api, f"{kind}/set?dry_run=true", **named, **change)
        [difference] = dry_run["diff"]
        form = await open_form(root, path, **named)
        preview = await root.submit(form, path, **{name: as_typed(value) for name, value in change.items()})
        assert (await root.submit(preview, path, step="confirm")).status == 303, change
        entry = last_entry(world)

        assert entry.details["changes"] == difference["fields"]
        assert by_field(difference["fields"]).keys() == change.keys()
        for name, (before, after) in by_field(difference["fields"]).items():
            if name == SECRET_FIELDS.get(kind):
                assert before is None
                assert after in ("set", "replaced")
                assert after in preview.text
            else:
                assert before != after
                assert name == "jwks" or after == change[name]
                words = f"Before: {describe_value(before)} → After: {describe_value(after)}"
                assert " ".join(words.split()) in preview.text
        assert "s3cret" not in preview.response.text + json.dumps(dry_run) + json.dumps(entry.details)
    assert "s3cret" not in world.dump()


async def test_a_services_tenant_and_kind_of_credential_show_as_what_they_change(world, api):
    await post(api, "services", name="microsoft", resources=[RESOURCE], client_id="id", client_secret=SECRET)
    kept = {"name": "microsoft", "resources": [RESOURCE]}

    await post(api, "services/change", **kept, client_id="id", client_secret=SECRET, tenant="corp.test")
    before, after = by_field(last_entry(world).details["changes"])["token_url"]
    assert "/common/" in before
    assert "/corp.test/" in after

    await post(api, "services/change", **kept, api_key=True)
    changed = by_field(last_entry(world).details["changes"])
    assert changed["api_key"] == (False, True)
    assert changed["client_secret"] == (None, "removed")


async def test_a_dry_run_on_the_command_line_shows_the_same_difference(world, api, cli):
    arguments = ("resource", "set", RESOURCE, "--name", "Notes", "--tick-all", "--dry-run")
    from_api = await post(api, "resources/set?dry_run=true", url=RESOURCE, name="Notes", tick_all=True)

    assert cli(*arguments, "--json")["diff"] == from_api["diff"]
    assert "name: '' → 'Notes'; tick_all: False → True" in cli(*arguments)
    assert cli("resource", "list", "--json")[0]["name"] == ""


async def test_the_audit_page_says_in_words_what_changed(world, root, api):
    await post(api, "resources/rotate-secret", url=RESOURCE)
    await post(api, "policy/set", pushed_requests=False)
    rule = await post(api, "rules", pattern="a.test", verdict="allow", groups=["eng"], expires=FUTURE)
    await post(api, "rules/set", id=rule["id"], groups=[])
    await post(api, "users/reset", name="alice")

    text = (await root.open("/admin/audit")).text

    assert "secret: replaced" in text
    assert "pushed requests: yes → no" in text
    assert f"expires: {FUTURE}" in text
    assert "groups: eng → none" in text
    assert "user.reset alice password: removed" in text


async def test_an_old_form_is_refused_shows_what_changed_and_loses_nothing(world, root, api):
    await post(api, "users", name="bob", role="admin")
    form = await open_form(root, "users/change", name="bob")
    await post(api, "users/set", name="bob", role="user", groups=["eng"])

    refused = await root.submit(form, "users/change", email="bob@corp.test")

    assert refused.status == 409
    assert "Role Before: admin → After: user" in refused.text
    preview = await root.submit(refused, "users/change")
    await root.submit(preview, "users/change", step="confirm")
    [bob] = (await api.get("/users?q=bob")).json()["items"]
    assert (bob["role"], bob["groups"], bob["email"]) == ("user", ["eng"], "bob@corp.test")


async def test_an_old_preview_is_refused_and_an_untouched_field_takes_the_new_value(world, root, api):
    await post(api, "resources/set", url=RESOURCE, scope_groups={"notes:write": ["eng", "ops"]})
    preview = await do(root, "resources/change", confirm=False, at={"url": RESOURCE}, name="Notes")
    await post(api, "resources/set", url=RESOURCE, default_verdict="deny", scope_groups={"notes:write": ["eng"]})

    refused = await root.submit(preview, "resources/change", step="confirm")

    assert refused.status == 409
    _, fields = refused.form("resources/change")
    assert fields["name"] == ["Notes"]
    assert fields["default_verdict"] == ["deny"]
    assert "ops" not in "".join(fields["scope_groups"])


async def test_an_old_form_does_not_bring_back_a_group_that_was_taken_away(root, api):
    await post(api, "users", name="bob", groups=["prod", "staff", "temp"])
    form = await open_form(root, "users/change", name="bob")
    await post(api, "users/set", name="bob", groups=["staff", "temp", "ops"])

    refused = await root.submit(form, "users/change", groups=["prod", "staff", "eng"])

    assert {group for group, ticked in refused.checkboxes.items() if ticked} == {"staff", "ops", "eng"}
    assert "damaged" in (await root.submit(form, "users/change", seen='{"groups": [1]}')).text


async def test_changing_a_rule_has_the_safeguards_of_adding_one(api):
    pattern = "https://app.test/client.json"
    rule = await post(api, "rules", pattern=pattern, verdict="deny", resources=[RESOURCE])
    await post(api, "rules", pattern=pattern, verdict="allow", approved=True)

    assert (await api.post("/rules/set", json={"id": rule["id"], "resources": [MAIL]})).status_code == 404
    await post(api, "rules/set", id=rule["id"], verdict="review")
    assert [one["verdict"] for one in (await api.get("/rules")).json()["items"]] == ["review"]


async def test_a_providers_secret_does_not_follow_a_change_to_githubs_endpoints(world, api):
    await post(api, "providers", name="corp", client_id="id", client_secret="old", issuer="https://a.test")

    await post(api, "providers/set", name="corp", preset="github")

    assert [provider.secret_encrypted for provider in world.rows(Provider)] == [None]


async def test_a_rule_like_an_existing_one_says_what_it_replaces(world, root, api):
    await post(api, "rules", pattern="a.test", verdict="allow", groups=["eng"], expires=FUTURE)

    preview = await do(root, "rules", confirm=False, pattern="a.test", verdict="allow")
    await root.submit(preview, "rules", step="confirm")

    assert "This one replaces it" in preview.text
    assert "Before: eng → After: none" in preview.text
    assert by_field(last_entry(world).details["changes"]) == {"groups": (["eng"], []), "expires": (FUTURE, "")}


async def test_a_rule_cannot_be_changed_into_the_twin_of_another(api):
    await post(api, "rules", pattern="a.test", verdict="allow", groups=["eng"])
    other = await post(api, "rules", pattern="b.test", verdict="allow")

    assert "already" in (await api.post("/rules/set", json={"id": other["id"], "pattern": "a.test"})).text


@pytest.mark.parametrize(
    ("kind", "model", "more"), [("providers", Provider, {}), ("services", Service, {"resources": [RESOURCE]})]
)
async def test_a_form_asks_for_the_secret_again_before_it_goes_to_a_new_address(world, root, api, kind, model, more):
    await post(api, kind, name="corp", client_id="id", client_secret="old", issuer="https://a.test", **more)
    [before] = world.rows(model)

    refused = await do(root, f"{kind}/change", at={"name": "corp"}, issuer="https://b.test")

    assert "Enter it again" in refused.text
    assert [(row.issuer, row.secret_encrypted) for row in world.rows(model)] == [
        (before.issuer, before.secret_encrypted)
    ]
    outcome = await post(api, f"{kind}/set", name="corp", issuer="https://b.test")
    assert "It has none now" in " ".join(outcome["effect"]["notes"])
    assert [row.secret_encrypted for row in world.rows(model)] == [None]


async def test_change_replaces_every_field_and_set_keeps_them(world, api, cli, tmp_path):
    new_fields = {"name": "Notes", "description": "Your notes", "tick_all": True}
    await post(api, "resources/set", url=RESOURCE, groups=["eng"], **new_fields)

    async def stored():
        return (await api.get("/resources")).json()["items"][0]

    assert list((await stored())["scopes"]) == ["notes:read", "notes:write"]
    file = tmp_path / "all.toml"
    file.write_text(cli("export"))
    await post(api, "resources/change", url=RESOURCE, groups=[])
    assert (await stored()).items() >= {"name": "", "tick_all": False, "groups": [], "scopes": {}}.items()

    cli("apply", file)
    await post(api, "resources/set", url=RESOURCE, name="", tick_all=False)
    unnamed = cli("export")
    cli("apply", file)
    assert (await stored()).items() >= new_fields.items()
    file.write_text(unnamed)
    cli("apply", file)
    assert (await stored()).items() >= {"name": "", "tick_all": False}.items()


async def test_a_new_secret_is_in_no_difference(world, root):
    secret = shown_once(await do(root, "resources/rotate-secret", at={"url": RESOURCE}))

    assert by_field(last_entry(world).details["changes"]) == {"secret": (None, "replaced")}
    assert secret not in world.dump()
