import asyncio
import base64
import hmac
import json
import re

import httpx
import pytest

from authsrv.outbound import fetch
from authsrv.server.core.db.models import Delivery
from authsrv.server.jobs import webhooks
from tests.support.approvals import Agent
from tests.support.console import post
from tests.support.tools import ToolServer, add_rule
from tests.support.world import DOCUMENT

URL = "https://hooks.test/T0/secret-path"


@pytest.fixture
def received(world):
    async def deliver():
        await webhooks.deliver_due(world.instance)
        return [request for request in world.hosts.requests if request.method == "POST"]

    world.hosts.serve(URL, b"", 204)
    return deliver


async def test_each_event_is_sent_once_and_signed(world, cli, alice, time, received):
    secret = cli("webhook", "add", URL, "--json")["secret"]
    client = world.publish()
    tokens = await client.connect(alice)
    await client.refresh(tokens)
    world.publish(redirect_uris=["https://app.test/new"])
    time.advance(901)
    await client.refresh(tokens)
    cli("policy", "default", "review")
    waiting = await world.register(client_name="<!channel>")
    for state in "ab":
        await alice.open(waiting.authorization_url(state=state))

    await received()
    requests = await received()

    messages = {(message := json.loads(request.content))["type"]: message for request in requests}
    assert len(requests) == 3
    assert set(messages) == {"client.changed", "token.reused", "review.pending"}
    assert messages["client.changed"]["data"]["client_id"] == DOCUMENT
    assert "<" not in messages["review.pending"]["text"]
    for request in requests:
        signed = f"{request.headers['webhook-id']}.{request.headers['webhook-timestamp']}.".encode() + request.content
        signature = hmac.digest(base64.b64decode(secret.removeprefix("whsec_")), signed, "sha256")
        assert request.headers["webhook-signature"] == f"v1,{base64.b64encode(signature).decode()}"
    assert "secret-path" not in world.dump()
    assert secret[6:] not in world.dump()


async def test_a_failure_is_retried_and_shown(world, time, received):
    api = world.api()
    await api.post("/webhooks/test", json={"id": (await api.post("/webhooks", json={"url": URL})).json()["id"]})
    world.hosts.serve(URL, b"", 500)

    assert [len(await received()), len(await received())] == [1, 1]
    assert "A webhook is failing." in (await api.get("/overview")).json()["warnings"]
    world.hosts.serve(URL, b"", 200)
    for _ in range(2):
        time.advance(3600)
        first, second = await received()

    assert first.headers["webhook-id"] == second.headers["webhook-id"]
    assert (await api.get("/webhooks")).json()["items"][0]["failure"] is None


@pytest.mark.parametrize(
    ("address", "private", "sent"), [("10.0.0.1", False, 0), ("10.0.0.1", True, 1), ("169.254.0.9", True, 0)]
)
async def test_a_private_address_needs_that_webhooks_own_switch(world, alice, received, address, private, sent):
    api = world.api()
    world.hosts.addresses["hooks.test"] = [address]
    added = (await api.post("/webhooks", json={"url": URL, "allow_private": private})).json()
    await api.post("/webhooks/test", json={"id": added["id"]})

    assert len(await received()) == sent
    assert (await alice.open(world.publish("https://hooks.test/c").authorization_url())).status == 400


@pytest.mark.parametrize(
    ("url", "flags", "members"),
    [
        ("https://discord.com/api/webhooks/1/a", [], {"content", "allowed_mentions"}),
        ("https://discord.com/api/webhooks/1/a/slack", [], {"type", "timestamp", "text", "data"}),
        ("https://chat.googleapis.com/v1/spaces/a/messages?key=k", [], {"text"}),
        ("https://chat.corp.test/hooks/a", ["--format", "mattermost"], {"text"}),
        ("https://flows.test/a", ["--format", "teams"], {"type", "attachments"}),
        (
            "https://a.westus.logic.azure.com/workflows/a",
            [],
            {"type", "timestamp", "text", "data", "attachments", "event"},
        ),
        ("https://notdiscord.com/a", [], {"type", "timestamp", "text", "data"}),
    ],
)
async def test_each_chat_service_gets_its_format_with_a_strangers_words_inert(world, cli, alice, url, flags, members):
    world.hosts.serve(url, b"", 204)
    cli("webhook", "add", url, *flags)
    cli("policy", "default", "review")
    await alice.open((await world.register(client_name="`<users/all> @everyone")).authorization_url())

    await webhooks.deliver_due(world.instance)

    [request] = world.hosts.requests
    message = json.loads(request.content)
    assert set(message) == members
    assert "@everyone" in request.content.decode()
    if "type" not in message:
        assert re.fullmatch("`[^`<>]+`", message.get("content") or message["text"])


async def test_a_webhook_keeps_its_url_when_renamed_and_signs_with_a_replaced_secret(world, cli, received):
    added = cli("webhook", "add", URL, "--name", "Ops", "--json")
    cli("webhook", "set", added["id"], "--name", "Security")
    secret = cli("webhook", "rotate-secret", added["id"], "--json")["secret"]
    cli("webhook", "test", added["id"])

    [request] = await received()

    assert cli("webhook", "list", "--json")[0]["name"] == "Security"
    assert secret != added["secret"]
    signed = f"{request.headers['webhook-id']}.{request.headers['webhook-timestamp']}.".encode() + request.content
    signature = hmac.digest(base64.b64decode(secret.removeprefix("whsec_")), signed, "sha256")
    assert request.headers["webhook-signature"] == f"v1,{base64.b64encode(signature).decode()}"


async def sent_for_an_approval(world, alice, url):
    world.hosts.serve(url, b"", 204)
    await post(world.api(), "webhooks", url=url, events=["approval.waiting"])
    add_rule(world, "*", "ask")
    server = ToolServer(world)
    token = (await (await world.register(client_name="See https://evil.test")).connect(alice))["access_token"]
    link = await Agent(server, token).asks()
    await webhooks.deliver_due(world.instance)
    return link, json.loads(world.hosts.requests[-1].content)


async def test_at_discord_our_link_is_outside_the_code_span_and_a_strangers_inside(world, alice):
    link, message = await sent_for_an_approval(world, alice, "https://discord.com/api/webhooks/1/a")

    assert re.fullmatch(f"`[^`]*evil.test[^`]*` {link}", message["content"])


async def test_at_slack_only_our_link_is_in_markup(world, alice):
    link, message = await sent_for_an_approval(world, alice, "https://hooks.slack.com/services/T/B/x")

    plain, markup = (block["text"] for block in message["blocks"])
    assert (plain["type"], "https://evil.test" in plain["text"]) == ("plain_text", True)
    assert (markup["type"], markup["text"]) == ("mrkdwn", f"<{link}>")


async def test_a_teams_workflow_gets_a_message_with_a_button(world, alice):
    link, message = await sent_for_an_approval(world, alice, "https://a.westus.logic.azure.com/workflows/a")

    assert (message["type"], message["event"]) == ("message", "approval.waiting")
    assert message["attachments"][0]["content"]["actions"][0]["url"] == link


async def test_a_slow_receiver_is_waited_for_and_sent_the_message_once(world, api, time, monkeypatch):
    monkeypatch.setattr(fetch, "DEADLINE", 0.2)
    arrived = []

    async def answer_late(request):
        arrived.append(request)
        time.advance(webhooks.TIMEOUT - 5)
        await webhooks.deliver_due(world.instance)
        await asyncio.sleep(0.3)
        return httpx.Response(200, stream=httpx.ByteStream(b""))

    monkeypatch.setattr(world.hosts, "handle_async_request", answer_late)
    await post(api, "webhooks/test", id=(await post(api, "webhooks", url=URL))["id"])
    await webhooks.deliver_due(world.instance)

    assert len(arrived) == 1
    assert world.rows(Delivery) == []


async def test_a_receiver_that_is_gone_gets_nothing_more_until_a_test(world, api, alice, client, time, received):
    added = await post(api, "webhooks", url=URL)
    world.hosts.serve(URL, b"", 410)
    await post(api, "webhooks/test", id=added["id"])
    assert len(await received()) == 1

    world.add_rule("loopback", "review")
    await alice.open(client.authorization_url())
    time.advance(3600)
    assert len(await received()) == 1
    assert "410 Gone" in (await api.get("/webhooks")).json()["items"][0]["failure"]

    world.hosts.serve(URL, b"", 204)
    await post(api, "webhooks/test", id=added["id"])
    assert len(await received()) == 2
    assert (await api.get("/webhooks")).json()["items"][0]["failure"] is None


async def test_retry_after_puts_the_next_try_off(world, api, time, received):
    await post(api, "webhooks/test", id=(await post(api, "webhooks", url=URL))["id"])
    world.hosts.serve(URL, b"", 429, retry_after="600")

    counts = []
    for seconds in (0, 590, 20):
        time.advance(seconds)
        counts.append(len(await received()))
    assert counts == [1, 1, 2]
