"""Tokens with no browser: ID-JAGs, workloads, and what completes client credentials."""

import json

import pytest
from joserfc.jwk import ECKey
from sqlalchemy import update

from authsrv.protocol.oauth import grant_types
from authsrv.server.core.db.models import User, Workload
from tests.support import agents
from tests.support.apps import claims_of, refusal
from tests.support.upstream import BOB, LOGOUT, rsa_key, stranger
from tests.support.world import DAY, DOCUMENT, RESOURCE


@pytest.fixture
def corp(world):
    return agents.Enterprise(world, world.add_client(grants=["id_jag"]), join_domains=["corp.test"])


async def offered(world, time):
    time.advance(1)
    return (await world.http.get("/.well-known/oauth-authorization-server")).json()


async def test_each_grant_type_is_advertised_only_once_it_is_on(world, cli, time):
    before = await offered(world, time)
    assert before["grant_types_supported"] == ["authorization_code", "refresh_token"]
    assert {"device_authorization_endpoint", "authorization_grant_profiles_supported"}.isdisjoint(before)

    agents.Enterprise(world, world.add_client(grants=["client_credentials", "device_code"]))
    cli("resource", "set", RESOURCE, "--exchange", agents.FRONT)
    cli("policy", "set", "pushed-requests", "off")

    after = await offered(world, time)
    assert len(after["grant_types_supported"]) == 7
    assert set(after) ^ set(before) == {
        "device_authorization_endpoint",
        "authorization_grant_profiles_supported",
        "pushed_authorization_request_endpoint",
    }


async def test_a_resource_that_trusts_by_default_has_the_device_grant_advertised(world, cli, time):
    cli("policy", "default", "trust", "--resource", RESOURCE)

    assert "device_authorization_endpoint" in await offered(world, time)


async def test_an_id_jag_is_the_same_user_as_a_sign_in_and_gets_at_most_its_scope(world, corp, client):
    assertion = corp.id_jag(**BOB, scope="notes:read unknown")
    reply = (await corp.ask(assertion, scope="notes:read notes:write")).json()
    await corp.sign_in(bob := stranger(world), "corp", **BOB)

    assert reply["scope"] == "notes:read"
    assert "refresh_token" not in reply
    assert claims_of(reply["access_token"])["sub"] == claims_of((await client.connect(bob))["access_token"])["sub"]
    assert (await corp.ask(assertion)).status_code == 200
    assert refusal(await corp.ask(assertion, scope="notes:write")) == (400, "invalid_scope")
    assert refusal(await corp.ask(assertion, resource=agents.FRONT)) == (400, "invalid_target")

    await world.http.post("/providers/corp/logout", data={"logout_token": corp.sign(LOGOUT | {"sub": "b1"})})
    assert refusal(await corp.ask(assertion)) == (400, "invalid_grant")
    assert (await world.introspect(reply["access_token"]))["active"] is False


@pytest.mark.parametrize(
    ("changes", "error", "named"),
    [
        ({"iss": "https://other.test"}, "invalid_grant", "iss claim"),
        ({"aud": "https://other.test"}, "invalid_grant", "aud claim"),
        ({"aud": ["https://auth.test", "https://other.test"]}, "invalid_grant", "aud claim"),
        ({"client_id": "other"}, "invalid_grant", "client_id claim"),
        ({"jti": None}, "invalid_grant", "jti claim"),
        ({"sub": None}, "invalid_grant", "sub claim"),
        ({"iat": None}, "invalid_grant", "iat claim"),
        ({"exp": 1}, "invalid_grant", "expired"),
        ({"resource": "https://unknown.test"}, "invalid_grant", "resource claim"),
        ({"typ": "JWT"}, "invalid_grant", "typ: oauth-id-jag+jwt"),
        ({"key": "forged"}, "invalid_grant", "signature"),
        ({"resource": agents.FRONT}, "access_denied", "may not vouch"),
        ({"email_verified": None}, "access_denied", "no access here"),
        ({"cnf": {"jkt": "x"}}, "invalid_dpop_proof", "there is none"),
    ],
)
async def test_a_bad_id_jag_gets_its_error_and_the_timeline_names_the_claim(world, corp, changes, error, named):
    world.add_resource(agents.FRONT)
    changes = changes | ({"key": rsa_key("forged")} if "key" in changes else {})

    assert refusal(await corp.ask(corp.id_jag(**BOB | changes))) == (400, error)
    assert named in str(await world.steps())


async def test_a_provider_vouches_only_for_listed_clients_that_prove_themselves(world, corp):
    token = (await corp.ask(corp.id_jag(**BOB))).json()["access_token"]
    assert refusal(await corp.ask(corp.id_jag(**BOB), client_secret="wrong")) == (401, "invalid_client")

    corp.client = world.add_client(public=True, grants=["id_jag"])
    assert refusal(await corp.ask(corp.id_jag(**BOB))) == (400, "access_denied")
    corp.configure(join_domains=["corp.test"])
    assert refusal(await corp.ask(corp.id_jag(**BOB))) == (401, "invalid_client")
    assert not (await world.introspect(token))["active"]


async def test_an_id_jag_without_groups_does_not_prolong_a_place_that_rests_on_one(world, corp, time):
    corp.configure(join_groups=["staff"], max_age="1d")
    assert (await corp.ask(corp.id_jag(groups=["staff"]))).status_code == 200

    time.advance(DAY + 1)

    assert refusal(await corp.ask(corp.id_jag())) == (400, "access_denied")
    assert (await corp.ask(corp.id_jag(groups=["staff"]))).status_code == 200


async def test_a_workload_is_a_machine_with_a_subject_of_its_own(world, guarded):
    ci = agents.Platform(world)
    site = guarded()

    for audience in (world.issuer, [f"{world.issuer}/token"]):
        reply = (await ci.ask(aud=audience)).json()
        assert (await site.call(reply["access_token"])).status_code == 200
        assert "refresh_token" not in reply

    who = site.reached[0].caller
    assert who.subject == f"workload:ci:{agents.JOB}"
    assert who.is_machine is True
    assert len(world.rows(User)) == 1
    assert refusal(await ci.ask(params={"scope": "notes:write"})) == (400, "invalid_scope")
    world.add_resource(agents.FRONT)
    assert refusal(await ci.ask(params={"resource": agents.FRONT})) == (400, "invalid_target")
    for grant_type in ("client_credentials", "refresh_token"):
        assert (await world.client(who.client_id).post("/token", grant_type=grant_type)).status_code == 400


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"sub": "repo:acme-evil/site:ref:x"}, "sub claim"),
        ({"environment": "test"}, "environment claim"),
        ({"environment": None}, "environment claim"),
        ({"environment": ["live"]}, "environment claim"),
        ({"aud": "https://github.com/acme"}, "aud claim"),
        ({"iss": "https://other.test"}, "iss claim"),
        ({"exp": 1}, "expired"),
        ({"key": "forged"}, "signature"),
    ],
)
async def test_a_workloads_jwt_must_meet_every_condition(world, changes, named):
    ci = agents.Platform(world, claims={"sub": ["repo:acme/*"], "environment": ["live, staging"]})
    changes = changes | ({"key": rsa_key("forged")} if "key" in changes else {})
    assert (await ci.ask(environment="staging")).status_code == 200

    assert refusal(await ci.ask(**{"environment": "live"} | changes)) == (400, "invalid_grant")
    assert named in str(await world.steps())


@pytest.mark.parametrize(
    ("preset", "condition", "claims"),
    [
        (
            "kubernetes",
            "kubernetes.io.namespace=billing",
            {"sub": "system:serviceaccount:billing:a", "kubernetes.io": {"namespace": "billing"}},
        ),
        ("spiffe", "sub=spiffe://corp.test/billing/*", {"sub": "spiffe://corp.test/billing/a", "jti": None}),
    ],
)
async def test_a_cluster_that_cannot_be_reached_is_trusted_by_its_keys(world, cli, tmp_path, preset, condition, claims):
    cluster = agents.Platform(world)
    key = cluster.key.as_dict(private=False) | {"use": "jwt-svid" if preset == "spiffe" else "sig"}
    (tmp_path / "keys.json").write_text(json.dumps({"keys": [key]}))
    flags = [
        "--preset",
        preset,
        "--issuer",
        "https://cluster.local",
        "--jwks",
        tmp_path / "keys.json",
        "--claim",
        condition,
    ]
    cli("workload", "add", "pods", *flags, "--resource", RESOURCE, "--scope", "notes:read")

    token = (await cluster.ask(iss="https://cluster.local", **claims)).json()["access_token"]

    (tmp_path / "all.toml").write_text(cli("export"))
    assert "No differences" in cli("apply", tmp_path / "all.toml", "--prune")
    assert cluster.host.requests == []
    assert (await world.introspect(token))["active"]
    cli("workload", "set", "pods", "--claim", condition.replace("billing", "other"))
    assert not (await world.introspect(token))["active"]
    cli("workload", "remove", "pods")
    assert [one["name"] for one in cli("workload", "list", "--json")] == ["ci"]


@pytest.mark.parametrize(
    "flags",
    [
        "--preset github-actions",
        "--preset github-actions --claim ref=refs/heads/main",
        "--preset github-actions --claim sub=repo:*",
        "--preset github-actions --claim sub=repo:acme*",
        "--preset github-actions --claim sub=repo:acme/* --claim sub=repo:*",
        "--issuer https://token.actions.githubusercontent.com --claim sub=repo:*",
        "--preset kubernetes --issuer https://k.test --claim sub=system:serviceaccount:*",
        "--preset spiffe --issuer https://s.test --claim sub=spiffe://*",
        "--issuer https://x.test --claim sub=*",
        "--issuer https://k.test --claim sub=system:serviceaccount:*",
        "--issuer https://a.test --claim sub=arn:aws:iam::*",
    ],
)
async def test_a_workload_must_name_its_subject_or_owner(cli, flags):
    said = cli.fails("workload", "add", "ci", "--resource", RESOURCE, *flags.split())
    assert "its subject or its owner" in said or "may stand only" in said


async def test_a_stored_workload_that_admits_a_whole_cluster_gets_no_token(world):
    cluster = agents.Platform(world)
    subject = "system:serviceaccount:billing:job"

    def store(condition):
        world.manage(lambda op: op.db.execute(update(Workload).values(preset="oidc", claims={"sub": [condition]})))

    store("system:serviceaccount:billing:*")
    assert (await cluster.ask(sub=subject)).status_code == 200
    store("system:serviceaccount:*")
    assert refusal(await cluster.ask(sub=subject)) == (400, "invalid_grant")


async def test_two_secrets_live_during_a_rotation(world, cli, time):
    client = world.add_client(grants=["client_credentials"], resources=[RESOURCE], scopes=["notes:read"])

    async def works(*secrets):
        time.advance(1)
        return [
            (await client.post("/token", grant_type="client_credentials", client_secret=one)).is_success
            for one in secrets
        ]

    second = cli("client", "rotate-secret", client.id, "--keep-old", "1d", "--json")["client_secret"]
    assert await works(client.secret, second) == [True, True]
    time.advance(DAY)
    assert await works(client.secret, second) == [False, True]
    third = cli("client", "rotate-secret", client.id, "--keep-old", "1d", "--json")["client_secret"]
    cli("client", "retire-secret", client.id)
    assert await works(second, third) == [False, True]


async def test_a_document_client_acts_as_itself_only_when_an_admin_says_so(world, cli):
    key = ECKey.generate_key("P-256", {"kid": "k"})
    members = {
        "grant_types": ["client_credentials"],
        "redirect_uris": None,
        "jwks": {"keys": [key.as_dict(private=False)]},
    }
    client = world.publish(token_endpoint_auth_methods_supported=["none", "private_key_jwt"], **members)

    def ask(signed=True):
        return client.post(
            "/token", grant_type=grant_types.CLIENT_CREDENTIALS, **(client.assertion(key) if signed else {})
        )

    cli("policy", "add", DOCUMENT, "--verdict", "trust")
    assert refusal(await ask()) == (401, "invalid_client")
    assert world.hosts.requests == []
    giving = ["--verdict", "trust", "--grant", "client_credentials", "--resource", RESOURCE, "--scope", "notes:read"]
    assert "exact id" in cli.fails("policy", "add", "app.test", *giving)
    rule = cli("policy", "add", DOCUMENT, *giving, "--json")
    token = (await ask()).json()["access_token"]
    assert claims_of(token)["sub"] == DOCUMENT
    assert claims_of(token)["scope"] == "notes:read"
    assert refusal(await ask(signed=False)) == (401, "invalid_client")

    cli("policy", "remove", rule["id"])
    assert refusal(await ask()) == (400, "unauthorized_client")
    assert (await world.introspect(token))["active"] is False


async def test_a_kubernetes_api_servers_keys_are_asked_for_by_their_own_media_type(world):
    cluster = agents.Platform(world, preset="oidc")
    keys = json.dumps({"keys": [cluster.key.as_dict(private=False)]}).encode()

    def offer_only_a_jwk_set(request):
        is_accepted = "application/jwk-set+json" in request.headers["accept"]
        request.reply(200 if is_accepted else 406, keys, "application/jwk-set+json")

    cluster.host.answers["/keys"] = offer_only_a_jwk_set

    assert (await cluster.ask()).status_code == 200


async def test_a_github_subject_with_ids_is_matched_by_id_and_a_refusal_says_so(world):
    claims = {"sub": "repo:acme@123/site@456:ref:refs/heads/main", "repository_owner_id": "123"}
    assert (await agents.Platform(world).ask(**claims)).status_code == 400
    assert "condition on repository_id or repository_owner_id" in str(await world.steps())

    assert (await agents.Platform(world, claims={"repository_owner_id": ["123"]}).ask(**claims)).status_code == 200
