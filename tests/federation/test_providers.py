"""Signing in at an identity provider."""

import asyncio
import json
from urllib.parse import parse_qsl, urlsplit

import pytest

from authsrv import clock
from authsrv.server.core.db.models import BrowserSession, Grant, RedirectState
from authsrv.server.manage.people import providers, users
from tests.federation.conftest import last_attempt, users_by_name
from tests.support.apps import claims_of, refusal
from tests.support.people import Person
from tests.support.upstream import BOB, CLIENT_ID, LOGOUT, SECRET, Upstream, rsa_key, stranger
from tests.support.world import DAY


async def test_a_provider_signs_the_user_in_and_never_stands_in_for_consent(world, provider, client, bob):
    corp = provider()
    url = client.authorization_url(login_hint="bob@corp.test")

    first = await bob.get(url)
    assert first.status == 200
    assert first.location is None
    assert world.rows(RedirectState) == []
    assert corp.host.requests == []
    assert (await bob.submit(first, "/sign-in/provider", csrf="")).status == 403
    page = await corp.sign_in(bob, "corp", url, **BOB)

    assert page.location.startswith(f"{world.issuer}/authorize?")
    assert world.rows(Grant) == []
    assert corp.last_authorization["login_hint"] == "bob@corp.test"
    assert claims_of((await client.connect(bob))["access_token"])["username"] == "bob"
    assert "identity provider" in [step["name"] for step in await world.steps()]
    assert SECRET not in world.dump()


async def test_an_identity_is_an_issuer_and_a_subject(world, provider, bob):
    await provider().sign_in(bob, "corp", **BOB)

    await provider("other").sign_in(
        stranger(world), "other", **BOB | {"email": "robert@corp.test", "preferred_username": "robert"}
    )

    assert len({session.user_id for session in world.rows(BrowserSession)}) == 2


@pytest.mark.parametrize(
    "claims",
    [
        {"email_verified": "false"},
        {"email_verified": "True"},
        {"email_verified": "1"},
        {"email_verified": 1},
        {"email_verified": None},
        {"email": "bob@xcorp.test"},
        {"email": "bob@corp.test@evil.test"},
        {"email_verified": None, "userinfo": {"email": "bob@home.test", "email_verified": True}},
    ],
)
async def test_a_domain_rule_needs_an_address_that_is_verified(world, provider, bob, claims):
    page = await provider().sign_in(bob, "corp", **BOB | claims)

    assert page.status == 403
    assert "has no access here" in page.text
    assert list(users_by_name(world)) == ["alice"]


async def test_by_default_only_an_invited_user_gets_in(world, provider, bob):
    corp = provider(join_domains=[])
    assert (await corp.sign_in(bob, "corp", **BOB)).status == 403

    link = (await world.api().post("/users", json={"name": "Robert"})).json()["secrets"]["link"]
    await bob.submit(await bob.get(link), "/invitation", without_password="yes")
    await corp.link(bob, "corp", **BOB)

    later = stranger(world)
    await corp.sign_in(later, "corp", **BOB)
    assert "Robert" in (await later.get("/account")).text
    await world.http.post("/providers/corp/logout", data={"logout_token": corp.sign(LOGOUT | {"sub": "b1"})})
    assert [(await person.get("/account")).has_form("/sign-in") for person in (bob, later)] == [True, True]


async def test_a_provider_leaves_alone_a_group_that_an_admin_gave(world, provider):
    corp = provider(group_map={"Engineering": ["eng"]})
    world.manage(users.join, "alice", ["eng"])
    await corp.link(stranger(world, "alice"), "corp", sub="a1", groups=["Engineering"])

    await corp.sign_in(stranger(world), "corp", sub="a1")

    assert users_by_name(world)["alice"].groups == ["eng"]


@pytest.mark.sql
async def test_first_sign_ins_and_logouts_do_not_lose_races(world, provider, client):
    corp = provider()
    people = [stranger(world) for _ in range(3)]
    urls = [await corp.callback_url(person, "corp", BOB) for person in people]
    assert [page.status for page in await asyncio.gather(*map(Person.get, people, urls))] == [303] * 3

    logout = world.http.post("/providers/corp/logout", data={"logout_token": corp.sign(LOGOUT | {"sub": "b1"})})
    answers = await asyncio.gather(*(person.http.get(client.authorization_url()) for person in people), logout)

    assert answers[-1].status_code == 200
    assert max(answer.status_code for answer in answers) < 500


async def test_the_return_works_once_and_only_in_time_and_in_the_same_browser(world, provider, bob, time):
    corp = provider()
    thief = stranger(world)
    await thief.get("/account")
    urls = [await corp.callback_url(bob, "corp", BOB) for _ in range(2)]

    assert (await thief.get(urls[0])).status == 400
    assert corp.token_requests == []
    assert [(await bob.get(urls[0])).status for _ in range(2)] == [303, 400]
    time.advance(601)
    assert (await bob.get(urls[1])).status == 400


async def test_one_providers_answer_is_not_taken_for_anothers(world, provider, bob):
    corp = provider()
    other = provider("other")
    urls = [await corp.callback_url(bob, "corp", BOB) for _ in range(3)]

    assert (await bob.get(urls[0].replace("/corp/", "/other/"))).status == 400
    assert other.token_requests == []
    assert (await bob.get(f"{urls[1]}&iss={other.issuer}")).status == 502
    assert corp.token_requests == []
    assert (await bob.get(f"{urls[2]}&iss={corp.issuer}")).status == 303


@pytest.mark.parametrize(
    ("claims", "named_in_timeline"),
    [
        ({"nonce": "another"}, "nonce"),
        ({"nonce": None}, "nonce"),
        ({"aud": "another"}, "aud"),
        ({"aud": [CLIENT_ID, "another"], "azp": "another"}, "azp"),
        ({"iss": "https://another.test"}, "iss"),
        ({"exp": 1}, "expired"),
        ({"sub": "a\0"}, "sub"),
        ({"userinfo": {"sub": "another"}}, "userinfo"),
        ({"key": "forged"}, "signature"),
    ],
)
async def test_a_bad_id_token_signs_nobody_in(world, provider, bob, claims, named_in_timeline):
    corp = provider()
    key = rsa_key("forged") if "key" in claims else None

    page = await bob.get(await corp.callback_url(bob, "corp", BOB | claims, key))

    assert page.status == 502
    assert "Corp gave an answer that cannot be used" in page.text
    assert world.rows(BrowserSession) == []
    assert named_in_timeline in (await last_attempt(world))["steps"][-1]["facts"]["detail"]


async def test_a_provider_that_is_down_or_misconfigured_explains_itself(world, provider, client, bob):
    corp = provider(client_secret="wrong")
    assert (await corp.sign_in(bob, "corp", client.authorization_url(), **BOB)).status == 502
    attempt = await last_attempt(world)
    assert attempt["client_id"] == client.id
    assert "invalid_client" in attempt["steps"][-1]["facts"]["detail"]

    corp.host.answers["/token"] = lambda request: request.reply(503)
    page = await corp.sign_in(bob, "corp", **BOB)
    assert page.status == 503
    assert "Corp cannot be reached" in page.text

    authorization_url = await corp.press_button(bob, await bob.get("/account"), "corp")
    state = dict(parse_qsl(urlsplit(authorization_url).query))["state"]
    assert "did not sign you in" in (await bob.get(f"/providers/corp/callback?error=access_denied&state={state}")).text


async def test_a_private_provider_opens_the_network_to_nothing_else(world, provider, bob):
    corp = provider()
    await corp.sign_in(bob, "corp", **BOB)
    seen = len(corp.host.requests)

    page = await bob.get(world.client(f"https://127.0.0.1:{corp.host.port}/client.json").authorization_url())

    assert page.status == 400
    assert (await last_attempt(world))["reason"] == "barred address"
    assert len(corp.host.requests) == seen


async def test_groups_and_the_admin_role_follow_the_provider(world, provider, client, bob):
    mapping = {"group_map": {"Engineering": ["eng"]}, "admin_groups": ["IT"]}
    corp = provider(**mapping)
    await corp.sign_in(bob, "corp", **BOB, groups=["Engineering", "IT", "Other"])
    world.manage(users.join, "bob", ["local"])
    tokens = await client.connect(bob)
    assert claims_of(tokens["access_token"])["groups"] == ["eng", "local"]
    assert (await bob.get("/admin")).status == 200

    await corp.sign_in(stranger(world), "corp", **BOB, groups=["engineering"])

    assert (await world.introspect(tokens["access_token"]))["active"] is False
    assert (await bob.get("/admin")).status == 403
    assert users_by_name(world)["bob"].groups == ["local"]

    await corp.sign_in(stranger(world), "corp", **BOB, groups=["Engineering", "IT"])
    provider(idp=corp)
    assert users_by_name(world)["bob"].groups == ["local"]
    assert users_by_name(world)["bob"].role == "user"


@pytest.mark.parametrize(
    "how", ["next sign-in", "rules narrowed", "provider removed", "by sub", "by sid", "maximum age"]
)
async def test_someone_removed_at_the_provider_loses_access_even_with_a_password(
    world, provider, client, bob, time, how
):
    corp = provider(join_domains=[], join_groups=["staff"], max_age="1d")
    local = stranger(world, "bob")
    await corp.sign_in(bob, "corp", **BOB, groups=["staff"], sid="s1")
    await bob.submit(await bob.get("/account"), "/password", new_password=local.password)
    token_sets = [await client.connect(bob), await client.connect(local)]

    if how == "next sign-in":
        assert (await corp.sign_in(stranger(world), "corp", **BOB, groups=[])).status == 403
    elif how == "rules narrowed":
        provider(idp=corp, join_domains=[], join_groups=["managers"])
    elif how == "provider removed":
        world.manage(providers.remove, "corp")
    elif how == "maximum age":
        time.advance(DAY - 100)
        token_sets = [(await client.refresh(tokens)).json() for tokens in token_sets]
        assert max(tokens["expires_in"] for tokens in token_sets) <= 100
        time.advance(101)
    else:
        token = corp.sign(LOGOUT | ({"sub": "b1"} if how == "by sub" else {"sid": "s1"}))
        assert (await world.http.post("/providers/corp/logout", data={"logout_token": token})).status_code == 200

    assert [(await world.introspect(tokens["access_token"]))["active"] for tokens in token_sets] == [False, False]
    assert [refusal(await client.refresh(tokens)) for tokens in token_sets] == [(400, "invalid_grant")] * 2
    assert (await bob.get("/account")).has_form("/sign-in")
    assert (await local.sign_in(await local.get("/account"))).status == 403


async def test_a_grant_ends_at_the_maximum_age_of_its_own_sign_in(world, provider, client, time):
    corp = provider(max_age="1d")
    alice = stranger(world, "alice")
    later = stranger(world)
    await corp.link(alice, "corp", **BOB)
    await corp.sign_in(later, "corp", **BOB)
    local = await client.connect(alice)
    federated = await client.connect(later)

    time.advance(DAY + 1)

    assert [(await client.refresh(tokens)).status_code for tokens in (local, federated)] == [200, 400]


@pytest.mark.parametrize(
    "claims", [{"events": None}, {"nonce": "n"}, {"aud": "x"}, {"iss": "https://x.test"}, {"exp": 1}, {"jti": "used"}]
)
async def test_only_a_fresh_logout_token_signs_anyone_out(world, provider, bob, claims):
    corp = provider()
    await corp.sign_in(bob, "corp", **BOB)
    sent = [corp.sign(LOGOUT | {"sub": "nobody", "jti": "used"}), corp.sign(LOGOUT | {"sub": "b1"} | claims)]

    answers = [await world.http.post("/providers/corp/logout", data={"logout_token": token}) for token in sent]

    assert [answer.status_code for answer in answers] == [200, 400]
    assert len(world.rows(BrowserSession)) == 1


async def test_linking_needs_both_sign_ins_and_the_last_sign_in_method_stays(world, provider, bob, time):
    corp = provider()
    alice = stranger(world, "alice")
    await corp.sign_in(bob, "corp", **BOB)
    assert "already belongs to an account" in (await corp.link(alice, "corp", **BOB)).text

    url = corp.approve(
        await corp.press_button(alice, await alice.get("/account"), "corp", "/account/link"), {"sub": "a1"}
    )
    await alice.submit(await alice.get("/account"), "/sign-out")
    await alice.open("/account")  # Another session, which did not ask for the link.
    assert (await alice.get(url)).status == 403

    await corp.link(alice, "corp", sub="a1")
    page = await alice.get("/account")
    assert (await alice.submit(page, "/remove", kind="password")).status == 303
    assert "last way to sign in" in (await alice.submit(page, "/remove")).text

    time.advance(601)
    asked = await alice.submit(page, "/remove")
    assert "Confirm that it is you" in asked.text
    old = corp.approve(
        await corp.press_button(alice, asked, "corp"), {"sub": "a1", "auth_time": int(clock.now()) - 600}
    )
    assert corp.last_authorization["prompt"] == "login"
    assert (await alice.get(old)).status == 502


async def test_the_test_button_shows_the_mapping_and_changes_nothing(world, provider):
    corp = provider(group_map={"Engineering": ["eng"]})
    root = world.add_user("root", role="admin")
    sent = await root.submit(await root.open("/admin/providers"), "/providers/test")

    page = await root.get(corp.approve(sent.location, BOB | {"groups": ["Engineering", "<b>"]}))

    assert "Groups thereEngineering, <b> May joinYes Groups hereeng" in page.text
    assert set(users_by_name(world)) == {"alice", "root"}


async def test_google_admits_by_the_hosted_domain_and_not_by_the_address(world, provider, bob):
    google = provider("google")
    assert (await google.sign_in(bob, "google", **BOB)).status == 403
    assert (await google.sign_in(bob, "google", **BOB, hd="corp.test", iss=google.issuer[7:])).status == 303


async def test_entra_verifies_email_by_xms_edov_and_sends_group_overage_through_graph(world, provider, stack, bob):
    entra = Upstream(stack, "/tenant-id/v2.0")
    many = [f"{number:08}-aaaa-bbbb-cccc-dddddddddddd" for number in range(300)]
    entra.host.answers["/graph/me/getMemberObjects"] = {"value": many}
    mapping = {many[199].upper(): ["a"], many[299]: ["b"]}
    provider("entra", entra, api_url=f"{entra.host.url}/graph", group_map=mapping)
    person = {"sub": "e1", "email": "bob@corp.test", "preferred_username": "bob@corp.test"}

    assert (await entra.sign_in(bob, "entra", **person, email_verified=True)).status == 403
    await entra.sign_in(bob, "entra", **person, xms_edov=True, groups=many[:200])
    assert users_by_name(world)["bob@corp.test"].groups == ["a"]
    overage = {"_claim_names": {"groups": "src1"}, "_claim_sources": {"src1": {"endpoint": "https://graph.test/x"}}}
    await entra.sign_in(stranger(world), "entra", **person, xms_edov=True, **overage)
    assert users_by_name(world)["bob@corp.test"].groups == ["a", "b"]


@pytest.mark.parametrize(
    ("preset", "options", "claims"),
    [
        ("okta", {}, {"sub": "b1", "userinfo": BOB | {"groups": ["eng"]}}),
        ("keycloak", {}, BOB | {"groups": ["/eng"]}),
        ("keycloak", {"groups_claim": "realm_access.roles"}, BOB | {"realm_access": {"roles": ["eng"]}}),
        ("oidc", {"groups_claim": "https://corp.test/groups"}, BOB | {"https://corp.test/groups": "eng"}),
    ],
)
async def test_groups_are_found_where_each_provider_puts_them(world, provider, bob, preset, options, claims):
    idp = provider(preset, group_map={"eng": ["builders"]}, **options)

    await idp.sign_in(bob, preset, **claims)

    assert users_by_name(world)["bob"].groups == ["builders"]
    requested_groups_scope = "groups" in idp.last_authorization["scope"]
    assert requested_groups_scope == (preset == "okta")


async def test_github_has_private_addresses_paged_teams_and_errors_with_status_200(world, provider, stack, bob):
    github = Upstream(stack, token_path="/login/oauth/access_token")
    teams = [{"slug": f"t{number}", "organization": {"login": "Acme"}} for number in range(150)]

    def page_of_teams(request):
        number = int(dict(parse_qsl(urlsplit(request.path).query))["page"])
        github.send(request, teams[(number - 1) * 100 : number * 100])

    github.host.answers |= {
        "/api/v3/user": {"id": 7, "login": "Bob", "email": None},
        "/api/v3/user/emails": [
            {"email": "bob@home.test", "verified": True, "primary": True},
            {"email": "bob@fake.test", "verified": False, "primary": False},
            {"email": "bob@corp.test", "verified": True, "primary": False},
        ],
        "/api/v3/user/orgs": [{"login": "Acme"}],
        "/api/v3/user/teams": page_of_teams,
    }
    provider("github", github, join_domains=["fake.test"])
    assert (await github.sign_in(bob, "github")).status == 403

    provider("github", github, group_map={"acme/T149": ["last"], "ACME": ["staff"]})
    await github.sign_in(bob, "github")
    assert users_by_name(world)["Bob"].email == "bob@corp.test"
    assert users_by_name(world)["Bob"].groups == ["last", "staff"]

    github.host.answers["/login/oauth/access_token"] = {"error": "bad_verification_code"}
    assert (await github.sign_in(stranger(world), "github")).status == 502


async def test_providers_are_managed_by_command_api_and_file(world, cli, tmp_path):
    flags = ["--client-id", "x", "--secret-stdin", "--join-domain", "@Corp.test", "--json"]
    added = cli("provider", "add", "Google", *flags, stdin=f"{SECRET}\r\n")
    assert added["redirect_uri"] == f"{world.issuer}/providers/google/callback"
    cli(
        "provider",
        "add",
        "work",
        "--preset",
        "Okta",
        "--issuer",
        "corp.okta.com",
        "--client-id",
        "y",
        "--map",
        "cn=a=eng",
    )
    cli("provider", "set", "work", "--max-age", "12 hours")
    listed = (await world.api().get("/providers")).json()["items"]
    assert [(item["issuer"], item["join_domains"], item["group_map"], item["max_age"]) for item in listed] == [
        ("https://accounts.google.com", ["corp.test"], {}, 7 * DAY),
        ("https://corp.okta.com", [], {"cn=a": ["eng"]}, DAY / 2),
    ]

    exported = cli("export")
    (tmp_path / "all.toml").write_text(exported)
    assert SECRET not in exported + json.dumps(listed)
    assert "No differences" in cli("apply", tmp_path / "all.toml")
    cli("provider", "remove", "work")
    assert cli("apply", tmp_path / "all.toml", "--json")["changes"] == ["+ provider work"]

    for flags, message in [
        (["github", "--join-everyone"], "anyone can have"),
        (["x", "--issuer", "https://accounts.google.com/", "--join-everyone"], "anyone can have"),
        (["entra", "--issuer", "common"], "your own tenant"),
        (["x", "--issuer", "http://10.0.0.1"], "private network"),
        (["x", "--issuer", "https://corp.okta.com"], "already has that issuer"),
        (["x", "--issuer", "https://x.test", "--join-domain", "*.test"], "not a domain"),
        (["google"], "already an identity provider"),
    ]:
        assert message in cli.fails("provider", "add", *flags, "--client-id", "z")
