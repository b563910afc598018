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
from authsrv.check.remote import Remote
from authsrv.core.db.models import Client
from authsrv.core.outbound import fetch
from authsrv.core.settings import Settings
from tests.support.browser import look, sign_in
from tests.support.deployment import ASM, PRM, Deployment
from tests.support.people import PASSWORD, Person
from tests.support.world import RESOURCE


@pytest.fixture
def check(monkeypatch, tmp_path):
    monkeypatch.setattr(webbrowser, "open", lambda url: httpx.get(url, follow_redirects=True, trust_env=False))
    monkeypatch.setattr(login_checks, "REVOCATION_TIMEOUT", 0.3)

    async def run(url, login=False, **settings):
        return await report.run(
            await Remote.at(url, Settings(data_dir=tmp_path, **settings)), url, print if login else None
        )

    return run


def failed(found):
    return {one.name: one for one in found.checks if one.status == "failed"}


def answer(path, *reply):
    return lambda it: it.routes.update({path: lambda _: reply})


def move(old, new, **more):
    return lambda it: (it.routes.update({new: it.routes.pop(old)}), vars(it).update(more))


def server(**changes):
    return lambda it: it.server.update({k: v(it) if callable(v) else v for k, v in changes.items()})


def resource(**changes):
    return lambda it: it.resource.update({k: v(it) if callable(v) else v for k, v in changes.items()})


# Each check, how to break a deployment in that way if it does not know itself, and words that the remedy must have.
BROKEN = {
    "reachable": (answer("/mcp", 502, b"Bad Gateway"), "routes POST"),
    "tls": (None, "whole chain"),
    "no-redirect": (answer("/mcp", 307, b"", {"location": "/mcp/"}), "trailing slash"),
    "host-accepted": (answer("/mcp", 421, b"Invalid Host header"), "transport_security"),
    "token-required": (answer("/mcp", 200, {}), "Answer 401"),
    "challenge": (None, "rename it"),
    "challenge-names-metadata": (lambda it: vars(it).update(named=None), "resource_metadata="),
    "challenge-on-every-method": (None, "GET or HEAD"),
    "resource-metadata": (answer(PRM, 200, b"<html>"), "route that path"),
    "resource-well-known": (move(PRM, "/mcp/metadata", named="/mcp/metadata"), "straight there"),
    "resource-spelling": (resource(resource="http://localhost:1/mcp"), "behind the reverse proxy"),
    "resource-exact": (resource(resource=lambda it: it.origin), "path and all"),
    "resource-scopes": (resource(scopes_supported=["offline_access"]), "Take offline_access out"),
    "resource-cors": (None, "expose WWW-Authenticate"),
    "server-metadata": (answer(ASM, 404, {}), "routes /.well-known/oauth-authorization-server"),
    "server-well-known": (move(ASM, "/.well-known/openid-configuration"), "tries it first"),
    "issuer-spelling": (server(issuer=lambda it: f"{it.origin}/"), "trailing slash"),
    "https-urls": (server(jwks_uri="http://authsrv:9000/jwks"), "X-Forwarded-Proto"),
    "code-flow": (server(response_types_supported=["token"]), "code among"),
    "token-endpoint": (answer("/token", 403, b"Just a moment..."), "bot challenge"),
    "same-origin": (server(registration_endpoint="https://other.test/register"), "own origin"),
    "pkce": (server(code_challenge_methods_supported=["plain"]), "S256"),
    "client-documents": (server(client_id_metadata_document_supported="true"), "to true"),
    "registration": (server(registration_endpoint=None), "registration on"),
    "public-clients": (server(token_endpoint_auth_methods_supported=["client_secret_post"]), "List none"),
    "iss-advertised": (server(authorization_response_iss_parameter_supported=False), "Add iss"),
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


@pytest.mark.parametrize("broken", report.EVERY, ids=lambda one: one.name)
async def test_each_check_fails_alone_on_a_server_broken_in_its_way(stack, check, tmp_path, broken):
    (damage, remedy), name = BROKEN[broken.name], broken.name
    deployment = Deployment(stack, name, tls=(tmp_path, "127.0.0.1") if name == "tls" else ())
    if damage:
        damage(deployment)

    found = await check(deployment.url, login=broken in login_checks.CHECKS)
    assert list(failed(found)) == [name]
    assert (remedy in failed(found)[name].remedy, bool(failed(found)[name].detail)) == (True, True)
    assert (found.fails_a_must, found.score < 100, found.tier > 1) == (broken.level == "MUST", True, True)
    assert deployment.registered == 0


async def test_it_only_reads_until_told_to_sign_in(stack, check, tmp_path):
    deployment = Deployment(stack, tls=(tmp_path, "127.0.0.1"))
    found = await check(deployment.url, fetch_ca_file=deployment.host.ca_file)
    assert (found.score, found.tier) == (100, 1)
    assert [path for path, sent in deployment.host.requests if "regist" in path or sent["authorization"]] == []


async def test_a_check_that_cannot_run_is_skipped_and_costs_its_share(stack, check):
    deployment = Deployment(stack)
    del deployment.routes[PRM]
    found = await check(deployment.url, login=True)
    statuses = {one.name: one.status for one in found.checks}
    assert ([statuses[name] for name in ("pkce", "sign-in", "rotation")], found.tier) == (["skipped"] * 3, 3)
    assert found.score == 100 * list(statuses.values()).count("passed") // len(statuses)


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
    damage(deployment := Deployment(stack))
    expected = {one.client: one.connects for one in (await check(deployment.url)).clients}
    assert expected | verdicts == expected


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (lambda request: (401, b"x" * 2**20), "larger than 256 KiB"),
        (lambda request: request.rfile.read(1), "no whole answer"),
    ],
)
async def test_a_huge_or_slow_answer_gives_a_clear_line(stack, check, monkeypatch, reply, said):
    monkeypatch.setattr(fetch, "DEADLINE", 1)
    deployment = Deployment(stack)
    deployment.routes["/mcp"] = reply
    assert said in failed(await check(deployment.url))["reachable"].detail


@pytest.mark.parametrize(
    "odd", [None, 7, "", "\x1b]0;owned\x07\u202e", ["\ud800"], {"a": []}, "http://127.0.0.1:1/\x9b2J"]
)
async def test_odd_metadata_neither_crashes_it_nor_reaches_the_terminal(stack, check, odd):
    for document, keep in (("resource", ()), ("server", ()), ("server", ("issuer", "token_endpoint"))):
        deployment = Deployment(stack)
        damaged = getattr(deployment, document)
        damaged.update({name: odd for name in damaged if name not in keep})
        found = await check(deployment.url, login=True)
        assert (found.fails_a_must, all(one.detail.isprintable() for one in found.checks)) == (True, True)


@pytest.mark.parametrize("where", ["challenge", "issuer", "endpoint"])
async def test_a_public_server_cannot_steer_it_to_a_private_address(world, where):
    hosts, inside = world.hosts, "https://inside.test"
    hosts.addresses["inside.test"] = ["10.0.0.5"]
    hosts.serve(
        RESOURCE, {}, 401, www_authenticate=f'Bearer resource_metadata="{inside}"' if where == "challenge" else "Bearer"
    )
    hosts.serve(
        f"https://notes.test{PRM}", {"authorization_servers": [inside if where == "issuer" else "https://as.test"]}
    )
    hosts.serve(f"https://as.test{ASM}", {"token_endpoint": inside if where == "endpoint" else "https://as.test/t"})

    found = await report.run(await Remote(world.instance.fetcher, True).for_urls_from(RESOURCE), RESOURCE)
    assert any("not public" in one.detail for one in found.checks)
    assert ip_address("10.0.0.5") not in [ip_address(request.url.host) for request in hosts.requests]


async def test_authsrv_and_its_guard_score_100(live, http, browser):
    live.add_user("alice", role="admin")
    issuer, notes = live.serve(), live.serve_app("tests.servers.whoami", SDK="mcp")
    live.add_resource(notes)
    alice, printed = Person(http(), "alice", PASSWORD), live.cli("check", notes.removeprefix("http://"))
    assert all(words in printed for words in ("Score 100, tier 1.", "Gemini CLI", "inferred"))

    options = {"env": live.env | {"BROWSER": "true"}, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(*live.authsrv, "check", notes, "--login", "--json", **options)
    url = re.search(r"http\S+", (await process.stderr.readline()).decode())[0]
    await alice.get((await alice.decide(await alice.open(url))).location)
    found = json.loads((await process.communicate())[0])
    assert [one for one in found["checks"] if one["status"] != "passed"] == []
    assert (process.returncode, found["score"], found["tier"], len(found["checks"])) == (0, 100, 1, len(BROKEN))
    assert live.manage(lambda db, _: db.query(Client).count()) == 0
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
