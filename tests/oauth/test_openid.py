"""authsrv as an OpenID provider, and its branding."""

from urllib.parse import urlencode

import pytest
from joserfc import jwt
from joserfc.jwk import KeySet

from authsrv.protocol.errors import InputError
from authsrv.server.manage.servers import resources
from authsrv.server.web.pages import brand
from tests.support.apps import claims_of, refusal
from tests.support.guarded import bearer
from tests.support.world import RESOURCE

OPENID_SCOPES = "openid profile email groups offline_access"
REDIRECT_URI = "https://wiki.test/cb"
LOGOUT_URI = "https://wiki.test/bye"


@pytest.fixture
def bob(world):
    return world.add_user("bob", email="bob@corp.test", groups=["eng"])


async def userinfo(world, token):
    return await world.http.get("/userinfo", headers=bearer(token))


async def test_a_sign_in_alone_gives_an_id_token_and_opens_no_server(world, client, bob, guarded):
    page = await bob.open(client.authorization_url(scope=OPENID_SCOPES, resource=None, nonce="n1"))
    assert "no access to any MCP server" in page.text
    assert page.checkboxes == {"profile": True, "email": True, "groups": True}
    tokens = (await client.redeem((await bob.decide(page, scope=["email"])).returned["code"])).json()

    identity = jwt.decode(tokens["id_token"], KeySet.import_key_set((await world.http.get("/jwks")).json()), ["RS256"])
    user_claims = {"sub": identity.claims["sub"], "email": "bob@corp.test", "email_verified": True}
    assert identity.claims.items() >= (user_claims | {"aud": client.id, "nonce": "n1", "amr": ["pwd"]}).items()
    assert (await userinfo(world, tokens["access_token"])).json() == user_claims
    assert {"groups", "username", "name"}.isdisjoint(identity.claims | claims_of(tokens["access_token"]))
    server = guarded(scopes=[])
    assert [(await server.call(tokens[name])).status_code for name in ("access_token", "id_token")] == [401, 401]
    assert (await userinfo(world, tokens["id_token"])).status_code == 401
    assert refusal(await client.refresh(tokens, resource=RESOURCE)) == (400, "invalid_target")
    again = claims_of((await client.refresh(tokens)).json()["id_token"])
    assert again["auth_time"] == identity.claims["auth_time"]
    assert "nonce" not in again

    assert [resource["url"] for resource in (await world.api().get("/resources")).json()["items"]] == [RESOURCE]
    assert claims_of((await client.connect(bob, resource=None))["access_token"])["aud"] == RESOURCE
    await bob.submit(await bob.get("/account"), "/revoke", all="yes")
    assert (await userinfo(world, tokens["access_token"])).status_code == 401


@pytest.mark.parametrize("asked", [{"scope": OPENID_SCOPES}, {"scope": "openid notes:read", "resource": None}])
async def test_with_a_resource_the_token_opens_that_resource_too(world, client, bob, guarded, asked):
    tokens = await client.connect(bob, **asked)
    refreshed = (await client.refresh(tokens, scope=OPENID_SCOPES)).json()

    assert (await guarded().call(refreshed["access_token"])).status_code == 200
    assert "notes:write" not in refreshed["scope"]
    assert (await userinfo(world, tokens["access_token"])).status_code == 200


@pytest.mark.parametrize(("pass_email", "boxes"), [(False, {"email"}), (True, set())])
async def test_consent_has_no_box_for_what_the_token_holds_anyway(world, client, bob, pass_email, boxes):
    plain = "https://plain.test/mcp"
    world.manage(resources.add, resources.NewResource(plain, pass_email=pass_email))
    page = await bob.open(client.authorization_url(scope=OPENID_SCOPES, resource=plain))

    tokens = (await client.redeem((await bob.decide(page, scope=[])).returned["code"], resource=plain)).json()

    assert set(page.checkboxes) == boxes
    assert "your full name, your user name and groups" in page.text
    assert ("will see your email address" in page.text) == pass_email
    for claims in (claims_of(tokens["access_token"]), (await userinfo(world, tokens["access_token"])).json()):
        assert claims["groups"] == ["eng"]
        assert ("email" in claims) == pass_email


async def test_consent_says_what_a_token_holds_even_without_openid(client, bob):
    assert "your user name and groups" in (await bob.open(client.authorization_url())).text


async def test_personal_data_needs_openid_and_stays_under_an_admins_ceiling(world, client, bob):
    plain = await client.connect(bob, scope="email profile")
    assert "id_token" not in plain
    assert refusal(await userinfo(world, plain["access_token"])) == (403, "insufficient_scope")

    limited = await world.add_client(scopes=["openid", "notes:read"]).connect(bob, scope=OPENID_SCOPES)
    assert list((await userinfo(world, limited["access_token"])).json()) == ["sub"]


@pytest.mark.parametrize("asked", [{"prompt": "login"}, {"max_age": 0}, {"max_age": 60}])
async def test_a_client_can_ask_for_a_fresh_sign_in_once(world, client, bob, time, asked):
    await bob.open("/account")
    time.advance(100)
    url = client.authorization_url(scope="openid", login_hint="bob", **asked)

    page = await bob.get(url)
    assert page.form("/sign-in")[1]["username"] == ["bob"]
    returned_to = (await bob.sign_in(page)).location
    time.advance(100)
    tokens = (await client.redeem((await bob.decide(await bob.get(returned_to))).returned["code"])).json()

    identity = claims_of(tokens["id_token"])
    assert 99 <= identity["iat"] - identity["auth_time"] < 150
    assert (await bob.get(returned_to.replace("state=xyz", "state=new"))).has_form("/sign-in")
    assert (await bob.get(client.authorization_url(max_age=1000))).has_form("/consent")


async def test_a_silent_request_never_shows_a_form(world, client, bob):
    wiki = world.add_client(REDIRECT_URI)
    url = wiki.authorization_url(scope="openid", resource=None, prompt="none")

    assert (await bob.get(url)).location.startswith(f"{REDIRECT_URI}?error=login_required")
    untrusted = await bob.get(client.authorization_url(prompt="none"))
    assert untrusted.location is None
    assert untrusted.returned["error"] == "login_required"
    await bob.open("/account")
    assert (await bob.get(url)).returned["error"] == "consent_required"
    await wiki.connect(bob, scope="openid", resource=None)
    assert "code" in (await bob.get(url)).returned


async def test_logout_needs_proof_or_a_click_and_returns_only_where_registered(world, bob):
    client = await world.register(redirect_uris=[REDIRECT_URI], post_logout_redirect_uris=[LOGOUT_URI])
    hint = (await client.connect(bob, scope="openid"))["id_token"]
    alices_hint = (await client.connect(world.person("alice"), scope="openid"))["id_token"]

    async def log_out(**params):
        return await bob.get(f"/logout?{urlencode({'post_logout_redirect_uri': LOGOUT_URI, 'state': 's'} | params)}")

    assert (await log_out(id_token_hint=hint, post_logout_redirect_uri="https://evil.test/")).status == 400
    assert (await log_out(id_token_hint=hint, client_id="another")).status == 400
    assert "Sign out?" in (await log_out(id_token_hint=alices_hint)).text
    assert (await log_out(id_token_hint=hint)).location == f"{LOGOUT_URI}?state=s"
    assert (await bob.get("/account")).has_form("/sign-in")
    assert (await log_out(client_id=client.id)).location is None

    await bob.open("/account")
    done = await bob.get((await bob.submit(await log_out(client_id=client.id), "/sign-out")).location)
    assert done.attribute("back", "href") == f"{LOGOUT_URI}?state=s"
    assert (await bob.get("/account")).has_form("/sign-in")


async def test_branding_and_template_overrides(start, tmp_path):
    (tmp_path / "logo.PNG").write_bytes(b"\x89PNG")
    override = '\ufeff{% extends "authsrv/sign_in.html" %}{% block main %}{{ super() }}Call the help desk{% endblock %}'
    (tmp_path / "sign_in.html").write_text(override)
    world = await start(
        brand_name="<Acme>", brand_logo=tmp_path / "logo.PNG", brand_accent="FF0", template_dir=tmp_path
    )

    page = await world.person("").get("/account")

    assert "<Acme>" in page.text
    assert "help desk" in page.text
    assert page.has_form("/sign-in")
    assert (await world.http.get("/static/icon")).headers["content-type"] == "image/png"
    light, dark = [part[:7] for part in (await world.http.get("/static/style.css")).text.split("--accent: ")[-2:]]
    assert brand.contrast(light, "#ffffff") > 4.5
    assert dark == "#ffff00"

    (tmp_path / "error.html").write_text("\n{% if %}")
    with pytest.raises(InputError, match=r"error\.html, line 2"):
        await start(template_dir=tmp_path)
