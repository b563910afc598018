"""What real identity providers say about a person, and what of it reaches tools."""

import pytest

from authsrv import clock
from authsrv.server.core.db.models import BrowserSession
from authsrv.server.manage.servers import resources
from tests.federation.conftest import last_attempt, users_by_name
from tests.support import agents
from tests.support.apps import claims_of
from tests.support.console import post
from tests.support.scim import Directory
from tests.support.upstream import BOB, CLIENT_ID, LOGOUT, SECRET, Upstream, rsa_key, stranger
from tests.support.world import DAY, RESOURCE


def fail_userinfo(idp, status):
    idp.host.answers["/userinfo"] = lambda request: request.reply(status)


def sign_userinfo(idp, claims, key=None):
    signed = idp.sign(claims | {"iat": None, "exp": None}, key).encode()
    idp.host.answers["/userinfo"] = lambda request: request.reply(200, signed, "application/jwt")


@pytest.mark.parametrize("status", [401, 503])
async def test_an_id_token_that_has_everything_needs_no_userinfo(world, provider, bob, client, status):
    corp = provider(group_map={"Engineering": ["eng"]})
    fail_userinfo(corp, status)

    await corp.sign_in(bob, "corp", client.authorization_url(), **BOB, groups=["Engineering"])

    assert users_by_name(world)["bob"].groups == ["eng"]
    assert "userinfo failed" in str(await world.steps())


async def test_a_failed_userinfo_strips_no_group(world, provider, bob, client):
    corp = provider(group_map={"Engineering": ["eng"]})
    await corp.sign_in(bob, "corp", **BOB, userinfo={"groups": ["Engineering"]})
    token = (await client.connect(bob))["access_token"]
    fail_userinfo(corp, 401)

    assert (await corp.sign_in(stranger(world), "corp", **BOB)).status == 502

    assert users_by_name(world)["bob"].groups == ["eng"]
    assert (await world.introspect(token))["active"]


@pytest.mark.parametrize(
    ("changes", "key", "status"),
    [
        ({}, "upstream", 303),
        ({}, "forged", 502),
        ({"aud": "another"}, "upstream", 502),
        ({"sub": "x"}, "upstream", 502),
    ],
)
async def test_signed_userinfo_counts_if_it_is_the_providers_and_for_us(corp, bob, changes, key, status):
    sign_userinfo(corp, BOB | changes, rsa_key(key))

    assert (await corp.sign_in(bob, "corp", sub="b1")).status == status


async def test_groups_are_read_from_an_objects_keys_and_with_wide_spaces(world, provider, bob):
    zitadel = provider("zitadel", group_map={"eng": ["eng"], "営業\u3000部": ["sales"]})
    roles = {"eng": {"1": "corp.test"}, "営業\u3000部": {"1": "corp.test"}}

    await zitadel.sign_in(bob, "zitadel", **BOB, **{"urn:zitadel:iam:org:project:roles": roles})

    assert users_by_name(world)["bob"].groups == ["eng", "sales"]


async def test_the_timeline_names_the_groups_that_were_dropped(world, corp, bob, client):
    await corp.sign_in(bob, "corp", client.authorization_url(), **BOB, groups=["fine", 4711, {"id": 1}])

    assert "dropped 2 values of the claim groups, for not being a name: 4711" in str(await world.steps())


@pytest.mark.parametrize(
    ("preset", "claims", "named"),
    [
        ("oidc", {"email_verified": "true"}, None),
        ("entra", {"xms_edov": "1"}, None),
        ("oidc", {"email_verified": "yes"}, 'email_verified is "yes"'),
        ("entra", {"xms_edov": "0"}, 'xms_edov is "0"'),
        ("entra", {}, "xms_edov is absent"),
    ],
)
async def test_only_exact_strings_verify_an_address_and_any_other_is_named(
    world, provider, stack, bob, preset, claims, named
):
    idp = provider(preset, Upstream(stack, "/tenant/v2.0"))

    page = await idp.sign_in(bob, preset, **BOB | claims)

    assert page.status == (403 if named else 303)
    if named:
        assert named in (await last_attempt(world))["steps"][-1]["facts"]["detail"]


async def test_ad_fs_names_a_person_by_their_upn(world, provider, bob):
    adfs = provider("adfs", join_everyone=True)
    fail_userinfo(adfs, 401)

    await adfs.sign_in(bob, "adfs", sub="b1", upn="bob@corp.local", unique_name="CORP\\bob")

    assert set(users_by_name(world)) == {"alice", "bob@corp.local (adfs)"}
    assert "allatclaims" in adfs.last_authorization["scope"]


async def test_oktas_id_jag_admits_provisioned_users_and_the_settings_say_so(world):
    okta = agents.Enterprise(world, world.add_client(grants=["id_jag"]), join_domains=["corp.test"])
    assertion = okta.id_jag(sub="b1", email="bob@corp.test")
    changed = await post(world.api(), "providers/set", name="corp", label="Okta")
    assert "as Okta's, admits only users who" in str(changed)
    assert (await okta.ask(assertion)).status_code == 400
    assert "provisioned by SCIM" in str(await world.steps())

    await (await Directory.of(world, "corp")).add_user()

    assert claims_of((await okta.ask(assertion)).json()["access_token"])["username"] == "bob@corp.test"


async def test_oktas_id_jag_leaves_what_a_sign_in_has_verified(world, bob, time):
    okta = agents.Enterprise(world, world.add_client(grants=["id_jag"]), join_domains=["corp.test"])
    await okta.sign_in(bob, "corp", **BOB)
    time.advance(5)

    assert (await okta.ask(okta.id_jag(sub="b1", email="other@corp.test"))).status_code == 200
    assert users_by_name(world)["bob"].email == "bob@corp.test"


async def test_a_sign_in_without_auth_time_is_not_fresh(world, corp, bob):
    await corp.sign_in(bob, "corp", **BOB, auth_time=None)

    asked = await bob.get("/account/authenticator")
    assert "Confirm that it is you" in asked.text
    again = corp.approve(await corp.press_button(bob, asked, "corp"), BOB | {"auth_time": None})

    assert (await bob.get(again)).status == 502
    assert "add it as an optional claim" in str(await last_attempt(world))


async def test_a_sign_in_older_than_the_maximum_age_is_asked_for_again(world, provider, bob):
    corp = provider(max_age="1d")

    page = await corp.sign_in(bob, "corp", **BOB, auth_time=int(clock.now()) - 2 * DAY)

    assert world.rows(BrowserSession) == []
    assert (await bob.get(corp.approve(page.location, dict(BOB)))).location == f"{world.issuer}/account"
    assert corp.last_authorization["prompt"] == "login"


@pytest.mark.parametrize(("age", "status"), [(5, 200), (600, 400), (None, 400)])
async def test_a_logout_token_without_exp_is_bounded_by_its_iat(world, corp, age, status):
    token = corp.sign(LOGOUT | {"sub": "b1", "exp": None, "iat": age and int(clock.now()) - age})

    answers = [await world.http.post("/providers/corp/logout", data={"logout_token": token}) for _ in range(2)]

    assert [answer.status_code for answer in answers] == [status, 400]


async def test_a_pasted_discovery_url_works_when_the_issuer_ends_in_a_slash(world, stack, cli, bob):
    authentik = Upstream(stack, "/application/o/mcp")
    pasted = f"{authentik.issuer}/.well-known/openid-configuration"
    authentik.issuer = authentik.metadata["issuer"] = f"{authentik.issuer}/"
    flags = ["--client-id", CLIENT_ID, "--secret-stdin", "--allow-private", "--join-domain", "corp.test"]
    cli("provider", "add", "authentik", "--issuer", pasted, *flags, stdin=SECRET)

    callback = await authentik.callback_url(bob, "authentik", BOB)

    assert (await bob.get(f"{callback}&iss={authentik.issuer}")).status == 303
    assert "already has that issuer" in cli.fails(
        "provider", "add", "x", "--issuer", authentik.issuer, *flags, stdin=SECRET
    )


@pytest.mark.parametrize(
    ("preset", "typed", "issuer"),
    [
        ("auth0", "corp.eu.auth0.com", "https://corp.eu.auth0.com"),
        ("adfs", "fs.corp.test", "https://fs.corp.test/adfs"),
    ],
)
async def test_a_preset_needs_only_the_host(cli, preset, typed, issuer):
    cli("provider", "add", preset, "--issuer", typed, "--client-id", "x")

    assert cli("provider", "list", "--json")[0]["issuer"] == issuer


async def test_githubs_rate_limit_is_passing_trouble(world, provider, stack, bob):
    github = Upstream(stack, token_path="/login/oauth/access_token")
    github.host.answers["/api/v3/user"] = lambda request: request.reply(403, b"{}", x_ratelimit_remaining="0")
    provider("github", github)

    assert (await github.sign_in(bob, "github")).status == 503
    assert "Try later" in str(await last_attempt(world))


async def test_only_the_named_claims_reach_tools_and_they_stay_with_the_grant(world, corp, bob, client, cli, guarded):
    claims = {"department": "Research", "employee": {"id": 7}, "salary": 1, "essay": "x" * 2000}
    await corp.sign_in(bob, "corp", **BOB, **claims)
    assert {"ext", "email"}.isdisjoint(claims_of((await client.connect(bob))["access_token"]))
    cli(
        "provider",
        "set",
        "corp",
        *(f"--pass-claim={name}" for name in ("department", "employee.id", "essay", "absent")),
    )

    await corp.sign_in(first := stranger(world), "corp", client.authorization_url(), **BOB, **claims)
    tokens = await client.connect(first)
    await corp.sign_in(stranger(world), "corp", **BOB, department="Sales")
    tokens = (await client.refresh(tokens)).json()

    guard = guarded()
    await guard.call(tokens["access_token"])
    assert guard.reached[0].caller.claims["ext"] == {"department": "Research", "employee.id": 7}
    assert (await world.introspect(tokens["access_token"]))["ext"]["department"] == "Research"
    assert "the claim essay is not passed on" in str(await world.steps())
    cli("provider", "set", "corp", "--pass-claim", "employee.id")
    assert claims_of((await client.refresh(tokens)).json()["access_token"])["ext"] == {"employee.id": 7}


async def test_a_resource_that_opts_in_gets_the_address_and_consent_says_so(world, corp, bob, client):
    await corp.sign_in(bob, "corp", **BOB)
    assert "email address" not in (await bob.get(client.authorization_url())).text

    world.manage(resources.change, RESOURCE, pass_email=True)

    assert "will see your email address, bob@corp.test" in (await bob.get(client.authorization_url())).text
    assert claims_of((await client.connect(bob))["access_token"])["email"] == "bob@corp.test"
