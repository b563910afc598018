import asyncio
import json
import re
import subprocess
import webbrowser
from ipaddress import ip_address

import httpx
import pytest
from playwright.async_api import expect

from authsrv.check import login_checks, report
from authsrv.outbound import fetch
from authsrv.outbound.remote import Remote
from authsrv.server.core.db.models import Client
from authsrv.server.core.settings import Settings
from tests.support.browser import look, sign_in
from tests.support.deployment import ASM, PRM, Deployment
from tests.support.people import PASSWORD, Person
from tests.support.world import RESOURCE


@pytest.fixture
def check(monkeypatch, tmp_path):
    monkeypatch.setattr(webbrowser, "open", lambda url: httpx.get(url, follow_redirects=True, trust_env=False))
    monkeypatch.setattr(login_checks, "REVOCATION_TIMEOUT", 0.3)

    async def run(url, login=False, **settings):
        remote = await Remote.at(url, Settings(data_dir=tmp_path, **settings))
        return await report.run(remote, url, print if login else None)

    return run


def failed(outcome):
    return {result.name: result for result in outcome.checks if result.status == "failed"}


def answer(path, *reply):
    """Return a function that makes a deployment give a fixed reply at `path`."""
    return lambda deployment: deployment.routes.update({path: lambda _: reply})


def change_server_metadata(**changes):
    return lambda deployment: deployment.server.update(changes)


def change_resource_metadata(**changes):
    return lambda deployment: deployment.resource.update(changes)


def omit_metadata_url_from_challenge(deployment):
    deployment.named = None


def move_resource_metadata(deployment):
    deployment.routes["/mcp/metadata"] = deployment.routes.pop(PRM)
    deployment.named = "/mcp/metadata"


def move_server_metadata(deployment):
    deployment.routes["/.well-known/openid-configuration"] = deployment.routes.pop(ASM)


def use_origin_as_resource(deployment):
    deployment.resource["resource"] = deployment.origin


def add_slash_to_issuer(deployment):
    deployment.server["issuer"] = f"{deployment.origin}/"


# For each check: a function that breaks a deployment so that the check fails, and words that its remedy must contain.
# The function is None if `Deployment` itself implements that fault.
BROKEN = {
    "reachable": (answer("/mcp", 502, b"Bad Gateway"), "routes POST"),
    "tls": (None, "whole chain"),
    "no-redirect": (answer("/mcp", 307, b"", {"location": "/mcp/"}), "trailing slash"),
    "host-accepted": (answer("/mcp", 421, b"Invalid Host header"), "transport_security"),
    "token-required": (answer("/mcp", 200, {}), "Answer 401"),
    "challenge": (None, "rename it"),
    "challenge-names-metadata": (omit_metadata_url_from_challenge, "resource_metadata="),
    "challenge-on-every-method": (None, "GET or HEAD"),
    "made-up-token": (None, "cannot load the issuer's keys"),
    "resource-metadata": (answer(PRM, 200, b"<html>"), "route that path"),
    "resource-well-known": (move_resource_metadata, "straight there"),
    "resource-spelling": (change_resource_metadata(resource="http://localhost:1/mcp"), "behind the reverse proxy"),
    "resource-exact": (use_origin_as_resource, "path and all"),
    "resource-scopes": (change_resource_metadata(scopes_supported=["offline_access"]), "Take offline_access out"),
    "resource-cors": (None, "expose WWW-Authenticate"),
    "server-metadata": (answer(ASM, 404, {}), "routes /.well-known/oauth-authorization-server"),
    "server-well-known": (move_server_metadata, "tries it first"),
    "issuer-spelling": (add_slash_to_issuer, "trailing slash"),
    "https-urls": (change_server_metadata(jwks_uri="http://authsrv:9000/jwks"), "X-Forwarded-Proto"),
    "code-flow": (change_server_metadata(response_types_supported=["token"]), "code among"),
    "token-endpoint": (answer("/token", 403, b"Just a moment..."), "bot challenge"),
    "same-origin": (change_server_metadata(registration_endpoint="https://other.test/register"), "own origin"),
    "pkce": (change_server_metadata(code_challenge_methods_supported=["plain"]), "S256"),
    "client-documents": (change_server_metadata(client_id_metadata_document_supported="true"), "to true"),
    "registration": (change_server_metadata(registration_endpoint=None), "registration on"),
    "public-clients": (
        change_server_metadata(token_endpoint_auth_methods_supported=["client_secret_post"]),
        "List none",
    ),
    "iss-advertised": (change_server_metadata(authorization_response_iss_parameter_supported=False), "Add iss"),
    "server-cors": (None, "Access-Control-Allow-Origin"),
    "loopback-redirects": (None, "firewall"),
    "clock-skew": (None, "NTP"),
    "sign-in": (None, "attempt list"),
    "iss-returned": (None, "Add iss"),
    "foreign-redirect": (None, "error page"),
    "audience": (None, "token's aud"),
    "token-accepted": (None, "transport_security"),
    "forged-token": (None, "signature"),
    "streams": (None, "proxy_buffering off"),
    "refresh": (None, "Issue refresh tokens"),
    "rotation": (None, "new refresh token"),
    "revocation": (None, "honour it"),
    "revocation-delay": (None, "introspection"),
}


@pytest.mark.parametrize("broken", report.EVERY, ids=lambda check: check.name)
async def test_each_fault_fails_its_own_check_and_no_other(stack, check, tmp_path, broken):
    name = broken.name
    damage, remedy = BROKEN[name]
    deployment = Deployment(stack, name, tls=(tmp_path, "127.0.0.1") if name == "tls" else ())
    if damage:
        damage(deployment)

    outcome = await check(deployment.url, login=broken in login_checks.CHECKS)
    assert list(failed(outcome)) == [name]
    assert remedy in failed(outcome)[name].remedy
    assert failed(outcome)[name].detail
    assert outcome.fails_a_must == (broken.level == "MUST")
    assert outcome.score < 100
    assert outcome.tier > 1
    assert deployment.registered == 0


@pytest.mark.parametrize(
    ("claims", "detail"),
    [({"sub": "alice"}, "the token has no aud"), ({"aud": 5}, "aud is [5]"), ({"aud": [{}, None]}, "aud is [{}")],
)
async def test_a_token_whose_audience_is_missing_or_no_text_fails_the_check(stack, check, claims, detail):
    deployment = Deployment(stack, "audience")
    deployment.misaddressed_claims = claims

    outcome = await check(deployment.url, login=True)
    assert list(failed(outcome)) == ["audience"]
    assert detail in failed(outcome)["audience"].detail


async def test_without_login_nothing_is_registered_and_no_token_is_asked_for(stack, check, tmp_path):
    deployment = Deployment(stack, tls=(tmp_path, "127.0.0.1"))
    outcome = await check(deployment.url, fetch_ca_file=deployment.host.ca_file)
    assert outcome.score == 100
    assert outcome.tier == 1
    assert [path for path, _ in deployment.host.requests if "regist" in path] == []
    assert deployment.valid_tokens == set()
    assert report.NO_CALL_TRIED in outcome.notes


async def test_a_check_that_cannot_run_is_skipped_and_lowers_the_score(stack, check):
    deployment = Deployment(stack)
    del deployment.routes[PRM]
    outcome = await check(deployment.url, login=True)
    statuses = {result.name: result.status for result in outcome.checks}
    assert [statuses[name] for name in ("pkce", "sign-in", "rotation")] == ["skipped"] * 3
    assert outcome.tier == 3
    assert outcome.score == 100 * list(statuses.values()).count("passed") // len(statuses)


@pytest.mark.parametrize(
    ("damage", "verdicts"),
    [
        (BROKEN["registration"][0], {"Codex": "yes", "Gemini CLI": "maybe", "claude.ai": "no"}),
        (BROKEN["issuer-spelling"][0], {"FastMCP": "no", "Python SDK 1": "maybe"}),
        (BROKEN["resource-exact"][0], {"Gemini CLI": "no", "Inspector": "yes"}),
        (BROKEN["pkce"][0], {"Cursor": "no", "Codex": "no"}),
    ],
)
async def test_the_table_says_which_clients_a_fault_stops(stack, check, damage, verdicts):
    deployment = Deployment(stack)
    damage(deployment)

    outcome = await check(deployment.url)

    connects = {expectation.client: expectation.connects for expectation in outcome.clients}
    assert {client: connects[client] for client in verdicts} == verdicts


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (lambda request: (401, b"x" * 2**20), "larger than 256 KiB"),
        (lambda request: request.rfile.read(1), "no whole answer"),
    ],
)
async def test_a_huge_or_slow_answer_is_explained(stack, check, monkeypatch, reply, message):
    monkeypatch.setattr(fetch, "DEADLINE", 1)
    deployment = Deployment(stack)
    deployment.routes["/mcp"] = reply
    assert message in failed(await check(deployment.url))["reachable"].detail


@pytest.mark.parametrize(
    "odd", [None, 7, "", "\x1b]0;owned\x07\u202e", ["\ud800"], {"a": []}, "http://127.0.0.1:1/\x9b2J"]
)
async def test_odd_metadata_causes_no_crash_and_no_control_characters_in_the_report(stack, check, odd):
    for document, keep in (("resource", ()), ("server", ()), ("server", ("issuer", "token_endpoint"))):
        deployment = Deployment(stack)
        damaged = getattr(deployment, document)
        damaged.update({name: odd for name in damaged if name not in keep})
        outcome = await check(deployment.url, login=True)
        assert outcome.fails_a_must
        assert all(result.detail.isprintable() for result in outcome.checks)


@pytest.mark.parametrize("where", ["challenge", "issuer", "endpoint"])
async def test_a_public_server_cannot_steer_the_checks_to_a_private_address(world, where):
    hosts = world.hosts
    private_url = "https://inside.test"
    hosts.addresses["inside.test"] = ["10.0.0.5"]
    challenge = f'Bearer resource_metadata="{private_url}"' if where == "challenge" else "Bearer"
    issuer = private_url if where == "issuer" else "https://as.test"
    token_endpoint = private_url if where == "endpoint" else "https://as.test/t"
    hosts.serve(RESOURCE, {}, 401, www_authenticate=challenge)
    hosts.serve(f"https://notes.test{PRM}", {"authorization_servers": [issuer]})
    hosts.serve(f"https://as.test{ASM}", {"token_endpoint": token_endpoint})
    remote = await Remote(world.instance.fetcher, private=True).for_urls_from(RESOURCE)

    outcome = await report.run(remote, RESOURCE)

    assert any("not public" in result.detail for result in outcome.checks)
    assert ip_address("10.0.0.5") not in [ip_address(request.url.host) for request in hosts.requests]


async def test_authsrv_and_its_guard_score_100(live, http, browser):
    live.add_user("alice", role="admin")
    issuer = live.serve()
    notes = live.serve_app("tests.servers.whoami", SDK="mcp")
    live.add_resource(notes)
    printed = live.cli("check", notes.removeprefix("http://"))
    assert "Score 100, tier 1." in printed
    assert "Gemini CLI" in printed
    assert "inferred" in printed

    # BROWSER=true opens nothing, so the test follows the printed URL itself.
    command = [*live.authsrv, "check", notes, "--login", "--json"]
    process = await asyncio.create_subprocess_exec(
        *command, env=live.env | {"BROWSER": "true"}, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    url = re.search(r"http\S+", (await process.stderr.readline()).decode())[0]
    alice = Person(http(), "alice", PASSWORD)
    approved = await alice.decide(await alice.open(url))
    await alice.get(approved.location)
    output, _ = await process.communicate()
    outcome = json.loads(output)
    assert [result for result in outcome["checks"] if result["status"] != "passed"] == []
    assert process.returncode == 0
    assert outcome["score"] == 100
    assert outcome["tier"] == 1
    assert len(outcome["checks"]) == len(BROKEN)
    assert live.manage(lambda op: op.db.query(Client).count()) == 0
    assert live.run("check", f"{issuer}/nothing").returncode == 1

    page = await browser.new_page()
    await page.goto(f"{issuer}/admin/resources/show?url={notes}")
    await sign_in(page, "alice")
    await page.get_by_role("button", name="Run the checks").click()
    await expect(page.get_by_role("heading", name="tier 3")).to_be_visible()
    await expect(page.get_by_text("go back and tick")).to_be_visible()
    await look(page, "check")
    await page.go_back()
    await page.get_by_label("private network").check()
    await look(page, "resource-check")
    await page.get_by_role("button", name="Run the checks").click()
    await expect(page.get_by_role("heading", name="Score 100, tier 1")).to_be_visible()


async def test_the_token_command_refuses_an_answer_without_the_iss_that_was_promised(stack, check, cli):
    good, bad = Deployment(stack), Deployment(stack, "iss-returned")

    assert (await asyncio.to_thread(cli, "token", good.url)).count(".") == 2
    assert "does not name its issuer" in await asyncio.to_thread(cli.fails, "token", bad.url)
