import asyncio

import pytest

from authsrv.guard.issuer import reporter
from authsrv.server.core.db.models import Attempt, AttemptStep
from authsrv.server.core.records import timeline
from authsrv.server.jobs import schedule
from tests.support.console import post
from tests.support.guarded import call
from tests.support.world import DOCUMENT, RESOURCE

pytestmark = pytest.mark.sql


async def latest(api, **search):
    listed = (await api.get("/attempts", params=search)).json()["items"]
    return (await api.get(f"/attempts/{listed[0]['id']}")).json()


@pytest.fixture
def reporting(world, guarded, monkeypatch):
    monkeypatch.setattr(reporter, "GATHER_FOR", 0)

    async def call_tool(token, **options):
        site = guarded(**{"secret": world.resource_secret} | options)
        await site.call(token, call("read"))
        await site.guard.link.reporter.sending.wait()

    return call_tool


async def test_the_steps_of_one_try_are_joined(world, client, alice, reporting):
    await world.api().get("/attempts")
    await alice.sign_in(await alice.get(client.authorization_url()), password="wrong")
    tokens = await client.connect(alice)
    await reporting(tokens["access_token"])
    await client.refresh((await client.refresh(tokens)).json())

    attempt = await latest(api := world.api())

    names = [
        "registration",
        "request",
        "sign-in",
        "sign-in",
        "policy",
        "consent",
        "code",
        "token",
        "tool call",
        "refresh",
    ]
    assert [step["name"] for step in attempt["steps"]] == names
    assert attempt["steps"][2]["reason"] == "wrong password"
    assert attempt["steps"][-1]["times"] == 2
    assert (
        attempt.items()
        >= {"outcome": "connected", "user": "alice", "client_id": client.id, "resource": RESOURCE}.items()
    )
    assert len(world.rows(Attempt)) == 1
    assert (await api.get("/resources")).json()["items"][0]["heard_at"]
    assert (await api.get("/overview")).json()["days"][-1].items() >= {"connections": 1, "refusals": 1}.items()
    for secret in (alice.password, tokens["access_token"][-40:], tokens["refresh_token"][-40:], world.resource_secret):
        assert secret not in world.dump()


class Failures:
    """Each makes one thing go wrong. Its docstring is what the timeline must offer as the remedy."""

    def __init__(self, world, alice, time, guarded):
        self.world = world
        self.alice = alice
        self.time = time
        self.guarded = guarded
        self.client = world.publish()

    async def ask(self, **changes):
        return await self.alice.open(self.client.authorization_url(**changes))

    async def unknown_resource(self):
        """authsrv resource add"""
        await self.ask(resource="https://other.test/mcp")

    async def redirect_mismatch(self):
        """register this redirect"""
        await self.ask(redirect_uri="https://app.test/elsewhere")

    async def unreachable_document(self):
        """authsrv client pin"""
        self.world.hosts.fail(DOCUMENT)
        await self.ask()

    async def document_id_differs(self):
        """must correct the document"""
        self.world.publish(client_id="https://other.test/c")
        await self.ask()

    async def barred_address(self):
        """AUTHSRV_FETCH_ALLOW_NETWORKS"""
        self.world.hosts.addresses["app.test"] = ["10.0.0.1"]
        await self.ask()

    async def denied_by_rule(self):
        """remove the rule"""
        self.world.add_rule("app.test", "deny")
        await self.ask()

    async def user_outside_the_group(self):
        """Add the user to one of the groups"""
        self.world.add_rule("app.test", "allow", groups=["eng"])
        await self.ask()

    async def consent_denied(self):
        """chose by mistake"""
        await self.alice.decide(await self.ask(), "deny")

    async def wrong_verifier(self):
        """two sign-ins ran at once"""
        await self.client.redeem(await self.alice.approve(self.client.authorization_url()), code_verifier="w" * 43)

    async def expired_code(self):
        """within 5 minutes"""
        code = await self.alice.approve(self.client.authorization_url())
        self.time.advance(301)
        await self.client.redeem(code)

    async def refresh_reuse(self):
        """AUTHSRV_REFRESH_GRACE"""
        tokens = await self.client.connect(self.alice)
        await self.client.refresh(tokens)
        self.time.advance(61)
        await self.client.refresh(tokens)

    async def wrong_client_secret(self):
        """Enter the secret"""
        client = self.world.add_client()
        await client.redeem(await self.alice.approve(client.authorization_url()), client_secret="wrong")

    async def at_the_guard(self, **options):
        site = self.guarded(secret=self.world.resource_secret, **options)
        await site.call((await self.client.connect(self.alice))["access_token"], call("write"))
        await site.guard.link.reporter.sending.wait()

    async def wrong_audience(self):
        """guard's resource="""
        await self.at_the_guard(resource=f"{RESOURCE}/")

    async def missing_scope(self):
        """tick the scope"""
        await self.at_the_guard(tools={"write": ["notes:write"]})


COMPARED = {
    "unknown_resource": ("https://other.test/mcp", RESOURCE),
    "document_id_differs": ("https://other.test/c", DOCUMENT),
    "user_outside_the_group": ("no groups", "eng"),
    "wrong_audience": (RESOURCE, f"{RESOURCE}/"),
    "missing_scope": ("notes:read", "notes:read notes:write"),
}


@pytest.mark.parametrize("failure", [name for name, one in vars(Failures).items() if callable(one) and one.__doc__])
async def test_the_timeline_names_the_cause_and_the_remedy(world, alice, time, guarded, failure):
    root = world.add_user("root", role="admin")
    fail = getattr(Failures(world, alice, time, guarded), failure)
    await fail()

    attempt = await latest(world.api(), q="alice")

    [step] = [step for step in attempt["steps"] if step["reason"]]
    assert attempt["outcome"] == "refused"
    assert step["reason"] == failure.replace("_", " ")
    assert fail.__doc__ in step["facts"]["remedy"]
    if failure in COMPARED:
        assert (step["facts"]["sent"], step["facts"]["expected"]) == COMPARED[failure]
    page = await root.open(f"/admin/attempts/show?id={attempt['id']}")
    assert step["reason"] in page.text
    assert fail.__doc__ in page.text


async def test_an_attempt_that_just_stops_says_where(world, cli, alice):
    api = world.api()
    summaries = []
    client = await world.register()
    url = client.authorization_url()
    for step in (lambda: asyncio.sleep(0), lambda: alice.get(url), lambda: alice.open(url), lambda: alice.approve(url)):
        await step()
        summaries.append((await latest(api))["summary"])

    assert [summary.split(",")[0] for summary in summaries] == [
        "Registered",
        "Sign-in page shown",
        "Consent shown",
        "Code issued",
    ]
    assert "could not reach the client's redirect" in cli("attempt", "show", (await latest(api))["id"])
    assert "Code issued, never redeemed" in cli("attempt", "list", "--outcome", "unfinished")


async def test_searching(world, cli, client, alice):
    api = world.api()
    bob = world.add_user("Bob")
    await client.connect(alice)
    page = await bob.open(world.publish().authorization_url(resource="https://other.test/mcp"))
    reference = page.response.headers["authsrv-reference"]

    for words in (
        f" {reference.upper()} ",
        "bob",
        DOCUMENT,
        "app.test",
        "Example",
        "other.test",
        "refused",
        "unknown resource",
    ):
        assert [one["user"] for one in (await api.get("/attempts", params={"q": words})).json()["items"]] == ["Bob"], (
            words
        )
    assert (await api.get("/attempts", params={"q": "%"})).json()["items"] == []
    assert "authsrv resource add" in cli("attempt", "show", reference)


async def test_noise_is_merged_and_bounded_and_pushes_no_real_attempt_out(world, client, alice, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_ANONYMOUS", 10)
    await client.connect(alice)

    for number in range(200):
        await world.http.get(client.authorization_url(state=str(number)))
        await client.redeem("guess", client_id=f"nobody{number}")
        await client.redeem("guess")
        if number % 20 == 0:
            await schedule.store_attempts(world.instance)
    await schedule.store_attempts(world.instance)

    users = [attempt.user for attempt in world.rows(Attempt)]
    assert users.count("alice") == 1
    assert users.count(None) == 7
    assert len(world.rows(AttemptStep)) < 60


async def test_a_resource_cannot_write_into_anothers_attempts(world, client, alice, reporting):
    await reporting((await client.connect(alice))["access_token"], secret=world.add_resource("https://b.test"))

    assert (await latest(world.api(), q="alice"))["step"] == "token"
    assert (await world.http.post("/activity", json={"events": []})).status_code == 401


async def test_a_stranger_neither_rewrites_nor_hides_an_attempt_and_keys_in_urls_are_not_kept(
    world, client, alice, caplog
):
    api = world.api()
    await alice.open(client.authorization_url(resource="https://other.test/mcp?key=SEKRET"))
    await alice.open(client.authorization_url(state="b", resource="https://me:SEKRET@other.test/mcp"))
    for state in ("xyz", "c"):
        await world.connection().get(client.authorization_url(state=state, resource="unknown resource"))

    found = (await api.get("/attempts?q=other.test")).json()["items"]
    assert [(one["user"], one["resource"]) for one in found] == [("alice", "https://other.test/mcp")] * 2
    assert "SEKRET" not in world.dump() + caplog.text


async def test_the_allow_button_names_one_client_only(world, cli, alice):
    cli("policy", "default", "deny")
    await alice.open(world.client("https://app.test/*").authorization_url())
    attempt = await latest(world.api(), q="alice")

    page = await world.add_user("root", role="admin").open(f"/admin/attempts/show?id={attempt['id']}")

    assert "pattern=https%3A%2F%2Fapp.test%2F%252A" in page.response.text


@pytest.mark.parametrize("where", ["outside an attempt", "at one forwarded URL"])
async def test_a_reference_leads_to_its_own_person(world, api, client, where):
    await post(api, "resources/set", url=RESOURCE, groups=["finance"])
    url = "/admin" if where == "outside an attempt" else client.authorization_url()
    references = {}
    for name in ("ann", "ben", "cem"):
        references[name] = (await world.add_user(name).open(url)).response.headers["authsrv-reference"]
        if name == "ben":
            await api.get("/attempts")  # Two are stored in one batch, and the third in another.

    assert {name: (await latest(api, q=reference))["user"] for name, reference in references.items()} == {
        name: name for name in references
    }
