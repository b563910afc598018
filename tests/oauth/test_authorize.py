import pytest

from authsrv.server.core.db.models import Grant, PendingRequest
from authsrv.server.manage.servers import resources
from tests.support import agents
from tests.support.apps import CALLBACK, CHALLENGE, claims_of, refusal
from tests.support.world import ISSUER, RESOURCE


async def test_approval_returns_a_code_with_state_and_issuer(client, alice):
    answer = await alice.decide(await alice.open(client.authorization_url(state="a b&c=é")))

    assert answer.status == 303
    assert answer.location.startswith(f"{CALLBACK}?")
    assert answer.returned == {"code": answer.returned["code"], "state": "a b&c=é", "iss": ISSUER}


async def test_denial_reaches_the_client_and_grants_nothing(world, client, alice):
    answer = await alice.decide(await alice.open(client.authorization_url()), "deny")

    assert answer.status == 303
    assert answer.returned["error"] == "access_denied"
    assert answer.returned["state"] == "xyz"
    assert answer.returned["iss"] == ISSUER
    assert world.rows(Grant) == []


async def test_a_visit_without_cookies_is_repeatable_and_stores_nothing(world, client):
    for url in (client.authorization_url(), client.authorization_url(resource="https://unknown.test")):
        assert (await world.connection().get(url)).status_code == 200
    assert world.rows(PendingRequest) == []


async def test_a_posted_request_goes_on_as_a_get(client, alice):
    path, _, query = client.authorization_url().partition("?")
    posted = await alice.http.post(path, content=query, headers={"content-type": "application/x-www-form-urlencoded"})

    assert await alice.approve(posted.headers["location"])


@pytest.mark.parametrize(
    ("registered", "sent"),
    [
        ("http://localhost/cb", "http://localhost:5000/cb"),
        ("http://127.0.0.1:33418/", "http://127.0.0.1:5000/"),
        ("http://127.0.0.1:33418/", "http://127.0.0.1:33418"),
        ("http://[::1]/cb?a=b", "http://[::1]:5000/cb?a=b"),
        ("http://localhost:*/cb", "http://localhost:5000/cb"),
        ("someapp://host/cb", "someapp://host/cb"),
        ("com.example.app:/cb", "com.example.app:/cb"),
        ("https://app.test/cb?x=1", "https://app.test/cb?x=1"),
    ],
)
async def test_redirects_that_match(world, alice, registered, sent):
    client = await world.register(redirect_uris=[registered], application_type="web")
    client.redirect_uri = sent

    answer = await alice.decide(await alice.open(client.authorization_url()))

    assert answer.location.startswith(sent)
    assert (await client.redeem(answer.returned["code"])).status_code == 200


@pytest.mark.parametrize(
    "sent",
    [
        "http://localhost/other",
        "http://localhost/cb/",
        "http://localhost/cb?x=1",
        "http://localhost/cb#x",
        "http://localhost:*/cb",
        "http://127.0.0.1/cb",
        "http://localhost.b.test/cb",
        "http://localhost:80@b.test/cb",
        "https://app.test:444/cb",
        "https://APP.test/cb",
        "https://app.test/cb/../evil",
        "someapp://host/other",
        "javascript:alert(1)",
        None,
    ],
)
async def test_other_redirects_get_a_page_and_no_redirect_or_link(world, alice, sent):
    client = await world.register(redirect_uris=["http://localhost/cb", "https://app.test/cb", "someapp://host/cb"])
    anonymous = await alice.get(client.authorization_url(redirect_uri=sent))
    await alice.open("/account")
    signed_in = await alice.get(client.authorization_url(redirect_uri=sent))

    for page in (anonymous, signed_in):
        assert page.status == 400
        assert page.location is None
        assert page.attribute("back", "href") is None
        assert "redirect_uri cannot be used" in page.text


async def test_an_unknown_client_gets_a_page_whose_reference_is_in_the_log(world, alice, caplog):
    page = await alice.get(world.client("nobody").authorization_url())

    assert page.status == 400
    assert page.location is None
    reference = page.response.headers["authsrv-reference"]
    assert reference in page.text
    assert f"[{reference}] unknown client" in caplog.text
    assert "remedy:" in caplog.text


FAULTS = [
    ({"response_type": "token"}, "unsupported_response_type"),
    ({"response_type": None}, "invalid_request"),
    ({"response_mode": "fragment"}, "invalid_request"),
    ({"code_challenge": None, "code_challenge_method": None}, "invalid_request"),
    ({"code_challenge_method": None}, "invalid_request"),
    ({"code_challenge_method": "plain"}, "invalid_request"),
    ({"code_challenge": "short"}, "invalid_request"),
    ({"code_challenge": CHALLENGE + "\n"}, "invalid_request"),
    ({"scope": ["notes:read", "notes:write"]}, "invalid_request"),
    ({"state": ["xyz", "abc"]}, "invalid_request"),
    ({"resource": "https://unknown.test/mcp"}, "invalid_target"),
    ({"resource": f"{RESOURCE}#fragment"}, "invalid_target"),
    ({"resource": "notes"}, "invalid_target"),
    ({"resource": [RESOURCE, "https://other.test"]}, "invalid_target"),
    ({"request_uri": "https://app.test/request"}, "request_uri_not_supported"),
    ({"prompt": "none"}, "consent_required"),
]


async def test_an_untrusted_client_learns_of_errors_only_by_a_link(world, client, alice):
    for changes, error in FAULTS:
        page = await alice.open(client.authorization_url(**changes))
        assert page.status == 400, changes
        assert page.location is None, changes
        assert page.returned["error"] == error
        assert page.returned["state"] == "xyz"
        assert page.returned["iss"] == ISSUER
    assert world.hosts.lookups == []


async def test_a_trusted_client_is_redirected_to_but_only_after_sign_in(world, alice):
    client = world.add_client()
    assert (await alice.get(client.authorization_url(response_type="token"))).location is None

    for changes, error in FAULTS:
        page = await alice.open(client.authorization_url(**changes))
        assert page.status == 303, changes
        assert page.returned["error"] == error, changes
        assert page.returned["iss"] == ISSUER, changes


async def test_optional_empty_and_unknown_parameters_do_no_harm(client, alice):
    url = client.authorization_url(state=None, redirect_uri=None, resource=None, scope="", colour=["red", "blue"])
    answer = await alice.decide(await alice.open(url))

    assert set(answer.returned) == {"code", "iss"}
    tokens = (await client.redeem(answer.returned["code"], redirect_uri=None)).json()
    assert claims_of(tokens["access_token"])["aud"] == RESOURCE


@pytest.mark.parametrize(
    "sent",
    [
        "HTTPS://NOTES.test/mcp",
        "https://notes.test:443/mcp",
        f"{RESOURCE}/",
        f"{RESOURCE}?x=1",
        [RESOURCE, f"{RESOURCE}/"],
    ],
)
async def test_any_spelling_of_a_resource_gives_the_registered_audience(client, alice, sent):
    code = await alice.approve(client.authorization_url(resource=sent))

    assert claims_of((await client.redeem(code, resource=sent)).json()["access_token"])["aud"] == RESOURCE


async def test_among_several_resources_only_a_default_is_assumed(world, client, alice):
    world.add_resource("https://b.test")
    assert (await alice.open(client.authorization_url(resource=None))).returned["error"] == "invalid_target"

    world.add_resource("https://c.test", is_default=True)
    for sent in (None, "https://c.test/"):
        assert claims_of((await client.connect(alice, resource=sent))["access_token"])["aud"] == "https://c.test"


@pytest.mark.parametrize(
    ("asked", "granted"),
    [
        (None, "notes:read"),
        ("offline_access openid", "notes:read openid"),
        ("notes:write other:api", "notes:write"),
        ("notes:write  notes:read notes:write", "notes:read notes:write"),
    ],
)
async def test_scopes_are_narrowed_to_the_resource_and_not_to_the_registration(world, alice, asked, granted):
    client = await world.register(scope="notes:read")

    assert (await client.connect(alice, scope=asked))["scope"] == granted


async def test_with_no_default_marked_all_scopes_are_asked_for(world, client, alice):
    world.add_resource("https://b.test", {"a": "", "b": ""})

    assert (await client.connect(alice, resource="https://b.test"))["scope"] == "a b"


async def test_an_admins_limits_on_a_client_are_a_ceiling(world, alice):
    world.add_resource("https://b.test")
    client = world.add_client(resources=[RESOURCE], scopes=["notes:read"])

    page = await alice.open(client.authorization_url(scope="notes:read notes:write"))
    code = (await alice.decide(page, scope=["notes:read", "notes:write"])).returned["code"]

    assert page.checkboxes == {"notes:read": True}
    assert (await client.redeem(code)).json()["scope"] == "notes:read"
    assert (await alice.open(client.authorization_url(resource="https://b.test"))).returned["error"] == "invalid_target"


async def test_an_admin_may_waive_pkce_for_one_client_with_a_secret(world, alice):
    client = world.add_client(unsafe_without_pkce=True)
    code = await alice.approve(client.authorization_url(code_challenge=None, code_challenge_method=None))

    assert refusal(await client.redeem(code)) == (400, "invalid_grant")
    assert refusal(await client.redeem(code, code_verifier=None, redirect_uri=None)) == (400, "invalid_grant")
    assert (await client.redeem(code, code_verifier=None)).status_code == 200
    with_challenge = await alice.approve(client.authorization_url())
    assert refusal(await client.redeem(with_challenge, code_verifier=None)) == (400, "invalid_request")


async def test_a_resource_removed_while_consent_is_open_gives_no_code(world, client, alice):
    page = await alice.open(client.authorization_url())
    world.manage(resources.remove, RESOURCE)

    assert (await alice.decide(page)).status == 400


async def test_a_client_that_may_use_one_resource_need_not_name_it(world, alice):
    world.add_resource("https://wiki.test/mcp", is_default=True)
    client = world.add_client(resources=[RESOURCE], grants=["authorization_code", "device_code"])

    assert claims_of((await client.connect(alice, resource=None))["access_token"])["aud"] == RESOURCE
    started = (await agents.start_device(client, resource=None)).json()
    assert RESOURCE in (await agents.type_code(alice, started["user_code"])).text
