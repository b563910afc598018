import pytest

from authsrv.guard import InputError, OwnLogin
from authsrv.server.core.db.models import AuditEntry, Provider, User
from tests.support.console import do, open_form, shown_once
from tests.support.world import RESOURCE

LOGIN_URL = "https://shop.test/mcp-login"


async def test_the_console_adds_an_app_and_shows_its_secret_once(root):
    added = await do(root, "providers", name="shop", app=LOGIN_URL)
    secret = shown_once(added)
    page = await root.get("/admin/providers/show?name=shop")

    assert secret.startswith("authsrv_app_")
    assert LOGIN_URL in page.text
    assert secret not in page.text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["provider", "add", "a", "--app", "http://shop.test/login"], "must be https"),
        (["provider", "add", "a", "--app", "javascript:alert(1)"], "cannot be used"),
        (["provider", "add", "a", "--app", LOGIN_URL, "--admin-group", "x"], "takes no admin groups"),
        (["provider", "scim-token", "shop"], "is an app with its own login"),
        (["provider", "remove", "shop"], "first remove those"),
        (["resource", "set", RESOURCE, "--sign-in", "shoop"], "no identity provider 'shoop'"),
        (["resource", "set", RESOURCE, "--sign-in", "shop", "--second-factor"], "neither a second factor"),
    ],
)
async def test_a_mistake_about_an_app_is_named(cli, shop, arguments, words):
    assert words in cli.fails(*arguments)


async def test_removing_an_app_removes_its_users(world, cli, shop, ann, client):
    await shop.connect(ann, client)
    cli("resource", "remove", shop.resource)

    assert "removes its 1 user" in cli("provider", "remove", "shop")
    assert [user.name for user in world.rows(User)] == ["alice"]


async def test_an_export_applies_unchanged_and_makes_the_app_anew_elsewhere(world, cli, shop, ann, client, tmp_path):
    tokens = await shop.connect(ann, client)
    exported = cli("export")
    (tmp_path / "same.toml").write_text(exported)
    (tmp_path / "renamed.toml").write_text(exported.replace("shop", "mall"))

    cli("apply", tmp_path / "same.toml", "--prune")
    assert await shop.is_active(tokens)
    printed = cli("apply", tmp_path / "renamed.toml")

    assert shop.secret not in exported
    assert "authsrv_app_" in printed
    assert sorted(provider.name for provider in world.rows(Provider)) == ["mall", "shop"]


async def test_the_preview_and_the_audit_log_show_a_new_login_url_and_a_new_sign_in(world, shop, root):
    changes = [
        ("providers/change", {"name": "shop"}, "app", "https://shop.test/moved"),
        ("resources/change", {"url": RESOURCE}, "sign_in", "shop"),
        ("resources/change", {"url": RESOURCE}, "sign_in", ""),
    ]
    for path, named, field, value in changes:
        preview = await root.submit(await open_form(root, path, **named), path, **{field: value})
        assert (await root.submit(preview, path, step="confirm")).status == 303

        [change] = max(world.rows(AuditEntry), key=lambda entry: entry.id).details["changes"]
        assert (change["field"], change["after"] or "") == (field, value)
        assert value in preview.text


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [({"connect_to": "authsrv:9000"}, "connect_to: .* http:// or https://"), ({"ca_file": "none.pem"}, "ca_file")],
)
def test_a_mistake_in_the_apps_options_is_named_at_once(mistake, cause):
    with pytest.raises(InputError, match=cause):
        OwnLogin(issuer="https://auth.test", provider="shop", secret="authsrv_app_x", **mistake)
