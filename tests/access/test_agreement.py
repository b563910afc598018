"""Random admin changes over every kind of grant: a current token is revoked exactly when the next would be less.

Once a grant is revoked its next token is refused, so asking for one would prove nothing. After each change the test
therefore puts the grants' rows back as they were, and asks the token endpoint what it would have answered then.

AGREEMENT_SEEDS=200 runs it with more seeds.
"""

import json
import os
import random
from collections import Counter
from dataclasses import dataclass

import pytest
from joserfc.jwk import ECKey
from sqlalchemy import delete, select, update

from authsrv.protocol.oauth import grant_types
from authsrv.server.access import grant_kinds
from authsrv.server.core.db.models import Grant
from authsrv.server.jobs import schedule
from authsrv.server.manage.apps import clients
from authsrv.server.manage.people import groups, users
from authsrv.server.manage.servers import resources
from tests.support import agents
from tests.support.apps import claims_of
from tests.support.portal import open_portal, with_member_token
from tests.support.upstream import stranger
from tests.support.world import DOCUMENT, RESOURCE, document

SHARES = 4
"""Each seed makes one share of the changes, so any this many seeds in a row make them all."""
BOTH = ["notes:read", "notes:write"]
ROBOT = "https://robot.test/client.json"
ELSEWHERE = "https://elsewhere.test/cb"
GRANTS = Grant.__table__


@dataclass
class Holder:
    """Somebody who holds a token, and can ask for the next."""

    name: str
    kind: grant_kinds.GrantKind
    connect: object
    """Gets a first token. Returns None, or a refusal, if policy does not allow that now."""
    ask: object
    """Given the last reply, asks for the next token."""
    parent: "Holder | None" = None
    reply: dict | None = None

    @property
    def claims(self):
        return claims_of(self.reply["access_token"])


async def visit(person, url):
    """The page, after signing in if that is asked for and allowed."""
    page = await person.get(url)
    if page.has_form("/sign-in"):
        page = await person.sign_in(page)
        page = await person.get(page.location) if page.location else page
    return page


def refreshing(name, kind, client, first_request, headers=dict):
    async def connect():
        response = await first_request(headers())
        return response if response and "refresh_token" in response.json() else None  # Else it has no next token.

    return Holder(name, kind, connect, lambda reply: client.refresh(reply, headers=headers()))


def by_consent(name, client, person, resource=RESOURCE, headers=dict):
    async def first_request(sent_headers):
        page = await visit(person, client.authorization_url(resource=resource, scope=" ".join(BOTH), prompt="consent"))
        if page.has_form("/consent") and (answer := await person.decide(page)).location:
            return await client.redeem(answer.returned["code"], headers=sent_headers)

    return refreshing(name, grant_kinds.CONSENT, client, first_request, headers)


def by_portal(name, world, client, person):
    """The token that the portal gets for one member."""

    async def connect():
        page = await visit(person, client.authorization_url(resource=open_portal(world), prompt="consent"))
        every_scope = [f"notes {scope}" for scope in BOTH]
        if page.has_form("/consent") and (answer := await person.decide(page, server_scope=every_scope)).location:
            response = with_member_token(world, await client.redeem(answer.returned["code"]), RESOURCE)
            return response if "refresh_token" in response.json() else None

    async def ask(reply):
        return with_member_token(world, await client.refresh(reply), RESOURCE)

    return Holder(name, grant_kinds.PORTAL_MEMBER, connect, ask)


def by_device(name, client, person):
    async def first_request(_):
        started = (await agents.start_device(client, scope=" ".join(BOTH))).json()
        if "user_code" in started and (await visit(person, "/device")).has_form("/device"):
            page = await agents.type_code(person, started["user_code"])
            if page.has_form("/consent"):
                await person.decide(page)
                return await agents.poll(client, started)

    return refreshing(name, grant_kinds.DEVICE, client, first_request)


def by_asking(name, kind, ask, parent=None):
    return Holder(name, kind, ask, lambda _: ask(), parent)


def by_exchange(name, world, secret, parent):
    async def ask():
        return parent.reply and await agents.exchange(world, secret, parent.reply["access_token"])

    return by_asking(name, grant_kinds.EXCHANGE, ask, parent)


def by_personal_token(world, person):
    held = {}

    def ask(_=None):
        return world.http.post("/token", data={"grant_type": grant_types.PERSONAL, "token": held["token"]})

    async def connect():
        await visit(person, "/account")
        form = await person.get(f"/account/tokens?resource={RESOURCE}")
        if form.has_form("/tokens"):
            made = await person.submit(form, "/tokens", label="cron", scope=BOTH)
            held["token"] = next((word for word in made.text.split() if word.startswith("authsrv_pat_")), "none")
            return await ask()

    return Holder("personal", grant_kinds.PERSONAL_TOKEN, connect, ask)


def pin(world, metadata):
    world.manage(clients.pin, clients.Pin(metadata["client_id"], json.dumps(metadata)))
    return world.client(metadata["client_id"], redirect_uri=metadata["redirect_uris"][0])


async def arrange(world, tmp_path):
    """Returns the holders, and the changes that an admin might make. Each change comes with the one that undoes it."""
    world.manage(resources.change, RESOURCE, personal_tokens=True, default_scopes=[])
    front_secret = world.add_resource(agents.FRONT, exchanges={RESOURCE: BOTH})
    open_portal(world, RESOURCE, agents.FRONT)
    world.add_user("bob", groups=["eng"])
    world.manage(users.join, "alice", ["eng", "ops"])
    world.manage(groups.put, groups.NewGroup("guests", only=[agents.FRONT]))
    alice = stranger(world, "alice")
    bob = stranger(world, "bob")
    registered = await world.register(grant_types=["authorization_code", grant_types.DEVICE])
    published = pin(world, document(redirect_uris=[ELSEWHERE]))
    static = world.add_client(grants=["authorization_code", "device", "id-jag"])
    machine = world.add_client(grants=["client_credentials"], resources=[RESOURCE, agents.FRONT], scopes=BOTH)
    robot_key = ECKey.generate_key("P-256", {"kid": "k"})
    robot_keys = {"keys": [robot_key.as_dict(private=False)]}
    robot = pin(world, document(ROBOT, token_endpoint_auth_method="private_key_jwt", jwks=robot_keys))
    world.add_rule(ROBOT, "trust", grants=["client_credentials"], resources=[RESOURCE], scopes=BOTH)
    world.add_rule(registered.id, "allow", grants=["device_code"])
    corp = agents.Enterprise(world, static)
    await corp.link(alice, "corp", sub="a1")
    platform = agents.Platform(world)
    dpop_key = agents.new_key()

    def as_itself(client, resource=RESOURCE, **proof):
        return client.post("/token", grant_type="client_credentials", resource=resource, **proof)

    async def by_command_line():
        return agents.command_line_token(world, "bob")

    user_at_front = by_consent("user at the front", registered, alice, agents.FRONT)
    machine_at_front = by_asking("machine at the front", grant_kinds.MACHINE, lambda: as_itself(machine, agents.FRONT))
    holders = [
        by_consent("registered", await world.register(), bob),
        by_consent("document", published, alice),
        by_consent("static", static, bob),
        by_consent("bound", registered, bob, headers=lambda: agents.proof(dpop_key, f"{world.issuer}/token")),
        by_portal("document in the portal", world, published, alice),
        by_portal("static in the portal", world, static, bob),
        by_device("static device", static, alice),
        by_device("registered device", registered, bob),
        by_asking("static machine", grant_kinds.MACHINE, lambda: as_itself(machine)),
        by_asking("document machine", grant_kinds.MACHINE, lambda: as_itself(robot, **robot.assertion(robot_key))),
        by_asking("id-jag", grant_kinds.ID_JAG, corp.ask),
        by_asking("workload", grant_kinds.WORKLOAD, lambda: platform.ask(params={"resource": RESOURCE})),
        by_personal_token(world, bob),
        by_asking("command line", grant_kinds.COMMAND_LINE, by_command_line),
        user_at_front,
        machine_at_front,
        by_exchange("user's exchange", world, front_secret, user_at_front),
        by_exchange("machine's exchange", world, front_secret, machine_at_front),
    ]

    def pinned(name, **changes):
        (tmp_path / name).write_text(json.dumps(document(redirect_uris=[ELSEWHERE], **changes)))
        return f"client pin {DOCUMENT} --file {tmp_path / name}"

    def setting(command, usual, *others):
        return [(f"{command} {other}", f"{command} {usual}") for other in others]

    def rule(pattern, options):
        return (f"policy add {pattern} {options}", f"policy remove {pattern}")

    both = "--scope notes:read --scope notes:write"
    notes = f"resource set {RESOURCE}"
    robot_rule = f"policy add {ROBOT} --verdict trust --resource {RESOURCE}"
    changes = [
        *setting(notes, both, "--scope notes:read", "--scope notes:write", f"{both} --scope notes:admin", "--scope="),
        *setting(notes, "--group=", "--group ops", "--group eng", "--group nobody"),
        *setting(notes, "--scope-group=", "--scope-group notes:write=ops", "--scope-group notes:read=nobody"),
        *setting(notes, "--everyone", "--admins-only"),
        *setting(notes, "--portal", "--no-portal"),
        *setting(f"resource set {agents.FRONT}", "--everyone", "--admins-only"),
        *setting("group set eng", "--only=", "--only front", "--only notes", "--only none"),
        *setting("group set ops", "--only=", "--only front", "--only notes --only front"),
        ("user join bob guests", "user leave bob guests"),
        *((f"resource pause {name} --reason incident", f"resource resume {name}") for name in ("notes", "front")),
        *setting(notes, "--no-second-factor", "--second-factor"),
        *setting(
            notes, "--personal-tokens --no-require-dpop", "--no-personal-tokens", "--no-personal-tokens --require-dpop"
        ),
        *setting(
            f"resource set {agents.FRONT}",
            f"--exchange {RESOURCE}={','.join(BOTH)}",
            "--exchange=",
            f"--exchange {RESOURCE}=notes:read",
        ),
        *setting(f"resource set {agents.FRONT}", "--group=", "--group nobody"),
        *setting(f"resource set {agents.FRONT}", "--scope=", "--scope front:use"),
        *setting("policy default", "allow", "deny", "review", "trust"),
        *setting(f"policy default --resource {RESOURCE}", "inherit", "deny", "trust"),
        *setting("policy set refuse-loopback-only", "off", "on"),
        *setting("policy set same-origin-redirects", "off", "on"),
        *setting("policy set second-factor-groups", ",", "ops"),
        *setting("policy set registration", "open", "off"),
        *setting(
            robot_rule,
            f"--grant client_credentials {both}",
            "--grant client_credentials",
            "--grant client_credentials --scope notes:read",
            both,
        ),
        *setting(
            f"policy add {registered.id} --verdict allow",
            "--grant device_code",
            "--note plain",
            "--grant device_code --group ops",
        ),
        *setting(f"client set {machine.id}", both, "--scope=", "--scope notes:write"),
        *setting(
            f"client set {machine.id}",
            f"--resource {RESOURCE} --resource {agents.FRONT}",
            "--resource=",
            f"--resource {RESOURCE}",
        ),
        *setting(f"client set {machine.id}", "--grant client_credentials", "--grant authorization_code"),
        *setting(f"client set {static.id}", "--scope=", "--scope notes:read"),
        *setting(f"client set {static.id}", "--resource=", f"--resource {agents.FRONT}"),
        *setting(
            f"client set {static.id}",
            "--grant authorization_code --grant device --grant id-jag",
            "--grant device",
            "--grant authorization_code",
        ),
        *setting(f"client set {static.id}", "--refresh", "--no-refresh"),
        *setting(f"client set {static.id}", "--no-require-dpop", "--require-dpop"),
        *setting(f"client set {static.id}", "--name Wiki", "--name Renamed"),
        *setting("user set alice", "--group eng --group ops", "--group eng", "--group eng --group ops --group new"),
        *setting("user set bob", "--group eng", "--group ops", "--email bob@corp.test"),
        *setting("provider set corp", f"--vouch-client {static.id}", "--vouch-client somebody"),
        *setting("provider set corp", f"--vouch-resource {RESOURCE}", f"--vouch-resource {agents.FRONT}"),
        *setting("workload set ci", "--scope notes:read", both, "--scope notes:write"),
        *setting(
            "workload set ci", "--claim sub=repo:acme/*", "--claim sub=repo:other/*", "--claim sub=repo:acme/site:*"
        ),
        *setting("workload set ci", f"--resource {RESOURCE}", f"--resource {agents.FRONT}"),
        (pinned("dpop.json", dpop_bound_access_tokens=True), pinned("plain.json")),
        ("group remove ops", "user join alice ops"),
        *((f"user disable {name}", f"user enable {name}") for name in ("alice", "bob")),
        *(
            (f"client disable {client}", f"client enable {client}")
            for client in (registered.id, static.id, machine.id, grant_types.PERSONAL_CLIENT_ID)
        ),
        *(
            rule(pattern, options)
            for pattern in ("loopback", "app.test", DOCUMENT, static.id)
            for options in (
                "--verdict deny",
                "--verdict review",
                "--verdict allow --group ops",
                "--verdict trust --scope notes:read",
                f"--verdict deny --resource {agents.FRONT}",
            )
        ),
        # Losing a group takes something away only while a limit names it.
        *(
            (f"{notes} {limit}; user leave alice ops", f"user join alice ops; {notes} {no_limit}")
            for limit, no_limit in (("--group ops", "--group="), ("--scope-group notes:write=ops", "--scope-group="))
        ),
        (
            f"user set alice --role admin; {notes} --admins-only; user set alice --role user",
            f"{notes} --everyone",
        ),
        # So does losing the one group that lists a resource, while another group has a list.
        (
            "group set ops --only notes; user join alice guests; user leave alice ops",
            "user join alice ops; user leave alice guests; group set ops --only=",
        ),
        # Once a rule that admits a client has expired, the default is back in force.
        ("policy add app.test --verdict allow --expires 5s; policy default deny; wait", "policy default allow"),
    ]
    return holders, changes


def read_grants(world):
    with world.instance.database.snapshot() as db:
        return {row.id: row._asdict() for row in db.execute(select(GRANTS))}


def restore_grants(world, wanted):
    present = read_grants(world)
    with world.instance.database.transaction() as db:
        db.execute(delete(GRANTS).where(GRANTS.c.id.not_in(wanted)))
        for grant_id, row in wanted.items():
            if present.get(grant_id) != row:
                db.execute(update(GRANTS).where(GRANTS.c.id == grant_id).values(row))


def scopes_of(reply):
    return set(reply.get("scope", "").split())


async def get_tokens(holders):
    for holder in holders:
        response = await holder.ask(holder.reply) if holder.reply else None
        if response is None or response.status_code != 200:
            response = await holder.connect()
        assert response is None or response.status_code < 500, response.text
        holder.reply = response.json() if response and response.status_code == 200 else None


async def make_change(world, cli, time, command):
    if command == "wait":
        time.advance(6)
        await schedule.expire_rules(world.instance, world.job_clock)
        return
    before = read_grants(world)
    preview = cli.attempt(*command.split(), "--dry-run")
    assert read_grants(world) == before
    done = cli.attempt(*command.split())
    counts = ("grants_ended", "grants_narrowed", "grants_renewed")
    if done and "grants_ended" in done:
        after = read_grants(world)
        # Joining a group is only noted on a grant, for later tool rules. That neither ends, narrows nor renews it.
        # Nor does the end of a review that a grant of the portal waits for.
        noted = {"joined_group_at": None, "awaited_members": None, "version": 0}
        touched = [grant_id for grant_id in before if before[grant_id] | noted != after[grant_id] | noted]
        assert [preview[count] for count in counts] == [done[count] for count in counts], command
        assert sum(done[count] for count in counts) == len(touched), command


async def check_change(world, cli, time, holders, command):
    """Make the change, and compare each holder's current token with their next. Returns how each of them fared."""
    before = read_grants(world)
    await make_change(world, cli, time, command)
    after = read_grants(world)
    listed = {entry["id"] for entry in (await world.http.get("/revocations")).json()["revoked"]}
    grant_by_public_id = {row["public_id"]: grant_id for grant_id, row in before.items()}
    restore_grants(world, before)

    fared = []
    for holder in (holder for holder in holders if holder.reply):
        where = f"{holder.name}, after `{command}`"
        is_revoked = holder.claims["gid"] in listed
        following = await holder.ask(holder.reply)
        assert following.status_code in (200, 400), following.text
        would_be_less = following.status_code == 400 or not scopes_of(holder.reply) <= scopes_of(following.json())
        if would_be_less or (holder.parent and holder.parent.claims["gid"] in listed):
            assert is_revoked, f"{where}: the token lives on, though the next one gets {following.text}"
        else:
            groups_now = claims_of(following.json()["access_token"]).get("groups", [])
            claims_a_lost_group = not set(holder.claims.get("groups", [])) <= set(groups_now)
            if claims_a_lost_group:
                assert is_revoked, f"{where}: the token lives on, though it claims a group that was lost"
            elif "--claim" not in command:  # A workload's JWT is not kept, so new conditions renew its tokens.
                assert not is_revoked, f"{where}: the token is revoked, though the next one is as good"
            assert after[grant_by_public_id[holder.claims["gid"]]]["revoked_at"] is None, where
        assert not (is_revoked and command.startswith(("resource pause", "resource resume"))), where
        fared.append((holder.kind.name, is_revoked))
    restore_grants(world, after)
    return fared


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("AGREEMENT_SEEDS", SHARES))))
async def test_a_token_is_revoked_exactly_when_the_next_would_be_refused_or_narrowed(world, cli, time, tmp_path, seed):
    chance = random.Random(seed)
    holders, changes = await arrange(world, tmp_path)
    await get_tokens(holders)
    assert [holder.name for holder in holders if holder.reply is None] == []
    assert {holder.kind for holder in holders} == set(grant_kinds.BY_NAME.values())

    random.Random(seed // SHARES).shuffle(changes)
    to_make = changes[seed % SHARES :: SHARES]
    to_undo = []
    fared = Counter()
    while to_make:
        # Up to three changes are in force at a time, so that they meet each other and most holders have a token.
        if len(to_undo) > chance.randrange(3):
            commands = to_undo.pop(chance.randrange(len(to_undo)))
        else:
            commands, undoing = to_make.pop()
            to_undo.append(undoing)
        for command in commands.split("; "):
            fared.update(await check_change(world, cli, time, holders, command))
            await get_tokens(holders)

    assert sum(count for (_, is_revoked), count in fared.items() if is_revoked) >= 5
    assert all(fared[kind, False] for kind in grant_kinds.BY_NAME)
