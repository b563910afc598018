"""A form or an API request that is sent twice acts once."""

import asyncio
import json
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx
import pyotp
import pytest
from fastapi.routing import APIRoute, iter_route_contexts
from joserfc import jwt

from authsrv import clock
from authsrv.server.core.db.models import ApiKey, Grant, Submission
from authsrv.server.manage.people import users
from tests.support.apps import CALLBACK
from tests.support.console import open_form, post, shown_once
from tests.support.factors import SoftwarePasskey
from tests.support.people import PASSWORD, Page
from tests.support.site import PROVIDER, Form, Site
from tests.support.upstream import rsa_key
from tests.support.world import DAY, RESOURCE, World, password_hash

# What a person must type or press for a form to have an effect. Any other form is sent as it stands, with a sample in
# each required field.
TYPED = {
    "/account/password": {"current_password": PASSWORD, "new_password": "another password"},
    "/account/rename-passkey": {"name": "Renamed"},
    "/account/servers": {"server": "issues"},
    "/admin/do/api-keys/change": {"expires": "30d"},
    "/admin/do/clients": {"redirect_uris": CALLBACK},
    "/admin/do/clients/change": {"name": "Renamed"},
    "/admin/do/configuration/apply": {"toml": '[[resource]]\nurl = "https://applied.test/mcp"'},
    "/admin/do/groups/change": {"description": "Edited"},
    "/admin/do/policy/change": {"registration": "off"},
    "/admin/do/providers": {"issuer": f"{PROVIDER}/other", "client_id": "id"},
    "/admin/do/providers/change": {"label": "Edited"},
    "/admin/do/resources": {"url": "https://new.test/mcp"},
    "/admin/do/resources/change": {"description": "Edited"},
    "/admin/do/resources/move": {"new_url": "https://elsewhere.test/mcp"},
    "/admin/do/resources/serve": {"upstream": "https://pasted.test/mcp"},
    "/admin/do/rules": {"pattern": "new.test", "verdict": "deny"},
    "/admin/do/rules/change": {"note": "Edited"},
    "/admin/do/services": {"resources": RESOURCE, "api_key": "yes"},
    "/admin/do/services/change": {"label": "Edited"},
    "/admin/do/tool-rules": {"url": RESOURCE, "verdict": "deny"},
    "/admin/do/tool-rules/change": {"pattern": "edited"},
    "/admin/do/tools/class": {"tool_class": "write"},
    "/admin/do/users/add-to-group": {"names": "bob"},
    "/admin/do/tools/default": {"verdict": "deny"},
    "/admin/do/twins/merge": {"into": "erin"},
    "/admin/do/users/change": {"email": "edited@example.com"},
    "/admin/do/webhooks": {"url": "https://hooks.test/new"},
    "/admin/do/webhooks/change": {"name": "Edited"},
    "/admin/do/workloads": {"issuer": "https://new.test", "claims": "sub = job", "resources": RESOURCE},
    "/admin/do/workloads/change": {"scopes": "notes:read"},
    "/consent": {"decision": "allow"},
    "/invitation": {"password": PASSWORD},
    "/setup": {"password": PASSWORD},
    "/sign-in": {"username": "bob", "password": PASSWORD},
}
CHANGE_NOTHING = {"/authorize", "/logout", "/device", "/admin/resources/check"}
# These tables record requests, and not what the requests do.
NO_EFFECT = {"submissions", "single_use", "attempts", "steps", "tallies", "throttles"}


def computed_fields(site, form):
    """The codes and signatures that a person's devices make."""
    if form.path == "/account/authenticator":
        return {"code": pyotp.parse_uri(form.page.attribute("uri", "href")).at(int(clock.now()))}
    if form.path == "/account/passkeys":
        return {"credential": SoftwarePasskey().answer(form.page)}
    if form.path.startswith("/approvals/"):
        return {"decision": "allow"}
    if form.path == "/account/passkeys/another":
        return {"credential": site.passkey.answer(form.page, form=-1)}
    if form.path == "/sign-in/passkey":
        return {"credential": site.passkey.answer(form.page)}
    return {"/second-factor": {"code": site.phone.code(1)}, "/device": {"user_code": site.user_code}}.get(form.path, {})


def filled_in(site, form):
    required = [found["name"] for _, found in form.page.tags if "required" in found]
    samples = {name: "sample" for name in required if form.fields.get(name) == [""]}
    # Only a previewed form of the console reads `step`.
    return form.fields | samples | TYPED.get(form.path, {}) | computed_fields(site, form) | {"step": "confirm"}


async def forms_that_clients_post(site):
    person, _ = site.visits[0]
    page = await person.get("/admin")
    request = dict(parse_qsl(urlsplit(site.world.publish().authorization_url()).query))
    return [Form(person, page, "/authorize", request), Form(person, page, "/logout", {"state": "x"})]


async def form_after_the_provider(site):
    """No link leads to the page that asks whether to link an account."""
    carl = site.world.add_user("carl")
    sent = await carl.submit(await carl.open("/account"), "/account/link", provider="corp")
    asked = dict(parse_qsl(urlsplit(sent.location).query))
    key = rsa_key("upstream")
    now = int(clock.now())
    claims = {"iss": PROVIDER, "aud": "id", "sub": "c1", "iat": now, "exp": now + 300, "nonce": asked["nonce"]}
    id_token = jwt.encode({"alg": "RS256", "kid": key.kid}, claims | {"auth_time": now}, key)
    site.world.hosts.serve(f"{PROVIDER}/token_endpoint", {"access_token": "x", "id_token": id_token})
    site.world.hosts.serve(f"{PROVIDER}/jwks_uri", {"keys": [key.as_dict(private=False)]})
    page = await carl.get(f"{asked['redirect_uri']}?code=c&state={asked['state']}")
    return Form(carl, page, *page.form("/account/link/confirm"))


async def send(world, form, fields, cookies):
    """Post from a copy of the person's browser. Return what they would see, and the cookies that they then have."""
    http = world.connection(cookies=httpx.Cookies(cookies), headers={"origin": world.issuer})
    page = Page(await http.post(form.action, data=fields))
    return (page.status, page.location, page.text, sorted(http.cookies.items())), http.cookies


def effect(site):
    tables = {table.name: sorted(map(repr, rows)) for table, rows in site.rows().items() if table.name not in NO_EFFECT}
    return tables | {"folders": site.folders()}


def counts(rows_by_table):
    return {table: len(rows) for table, rows in rows_by_table.items()}


def form_routes(world):
    """Every POST route but the API's and the protocol's, which are plain routes."""
    routes = iter_route_contexts(world.app.routes.routes)
    posts = [route for route in routes if "POST" in route.methods and isinstance(route.original_route, APIRoute)]
    return [route for route in posts if not route.path.startswith("/admin/api/")]


async def first_that_acts(site, route, forms, original):
    """Send the route's forms until one has an effect, and return it with the fields that were sent."""
    await site.restore(original)
    untouched = effect(site)
    problems = []
    for form in (form for form in forms if route.path_regex.match(form.path)):
        fields = filled_in(site, form)
        (status, _, text, _), _ = await send(site.world, form, fields, form.person.http.cookies)
        if status < 400 and (effect(site) != untouched) != (route.path in CHANGE_NOTHING):
            return form, fields
        problems.append((status, text[-400:]))
        await site.restore(original)
    raise AssertionError(f"no form on any page makes {route.path} act: {problems[:2]}")


@pytest.mark.sql
async def test_every_post_route_acts_once_and_answers_the_same_in_turn_and_in_parallel(start, time):
    time.freeze()
    world = await start(rate_limits=False)
    site = await Site.furnish(world)
    forms = await site.forms() + await forms_that_clients_post(site) + [await form_after_the_provider(site)]
    original = site.rows()
    routes = form_routes(world)
    assert len(routes) > 70

    for route in routes:
        form, fields = await first_that_acts(site, route, forms, original)
        cookies = form.person.http.cookies
        await site.restore(original)
        first, cookies_after = await send(world, form, fields, cookies)
        once = effect(site)
        # A reload carries the cookies that the answer set. A second tap left before they came.
        for jar in (cookies_after, cookies):
            assert (await send(world, form, fields, jar))[0] == first, route.path
            assert effect(site) == once, route.path

        await site.restore(original)
        (one, _), (other, _) = await asyncio.gather(*(send(world, form, fields, cookies) for _ in range(2)))
        assert one == other, route.path
        assert one[0] == first[0], route.path
        assert counts(effect(site)) == counts(once), route.path


@pytest.fixture
async def resend(root):
    """Add an API key in the console. The function sends that form again, and `secret` is the key."""
    form = await open_form(root, "api-keys")

    async def send_form(person=root):
        return await person.submit(form, "api-keys", name="deploy")

    send_form.secret = shown_once(await send_form())
    return send_form


async def test_the_answer_is_stored_encrypted_and_any_replica_gives_it(world, root, resend):
    replica = await World.start(world.stack, **world.settings)

    again = await resend(replica.person("root", cookies=root.http.cookies))

    assert shown_once(again) == resend.secret
    assert resend.secret not in world.dump()
    assert not [value for value in root.http.cookies.values() if value in world.dump()]


async def test_after_five_minutes_a_reload_neither_shows_the_secret_nor_acts(world, root, time):
    await post(world.api(), "api-keys", name="deploy")
    preview = await root.submit(await open_form(root, "api-keys/rotate", name="deploy"), "rotate")
    secret = shown_once(await root.submit(preview, "rotate", step="confirm"))
    digests = {key.digest for key in world.rows(ApiKey)}

    time.advance(299)
    assert shown_once(await root.submit(preview, "rotate", step="confirm")) == secret
    for seconds in (2, DAY):
        time.advance(seconds)
        late = await root.submit(preview, "rotate", step="confirm")
        assert late.status == 409
        assert "carried out" in late.text
        assert secret not in late.text
    assert {key.digest for key in world.rows(ApiKey)} == digests


async def test_an_answer_is_not_shown_after_signing_out(world, root, resend):
    stolen = world.person("", cookies=httpx.Cookies(root.http.cookies))
    await root.submit(await root.get("/admin"), "/sign-out")
    answers = [await resend(), await resend(stolen)]
    await root.open("/admin")
    answers.append(await resend())

    assert [answer.status for answer in answers] == [403, 403, 409]
    assert not [answer for answer in answers if resend.secret in answer.text]


async def test_a_users_own_answer_is_gone_once_their_session_ends_or_their_role_changes(world, api):
    await post(api, "resources/set", url=RESOURCE, personal_tokens=True)
    for name, action, change in (("bob", "users/set", {"role": "user"}), ("eve", "users/reset", {})):
        person = world.add_user(name, role="viewer")
        form = await person.open(f"/account/tokens?resource={RESOURCE}")
        token = shown_once(await person.submit(form, "/tokens", label="cron"))
        await post(api, action, name=name, **change)

        again = await person.submit(form, "/tokens", label="cron")

        assert again.status == 409
        assert token not in again.text


async def test_an_answer_is_not_shown_after_demotion_or_to_another_admin(world, root, api, resend):
    other = world.add_user("other", role="admin")
    await other.open("/admin")
    assert (await resend(other)).status == 403

    await post(api, "users/set", name="root", role="viewer")
    assert (await resend()).status == 403


async def test_a_refusal_is_not_stored_so_the_same_form_works_once_the_cause_is_gone(world, root, api):
    await post(api, "api-keys", name="deploy")
    form = await open_form(root, "api-keys")
    assert (await root.submit(form, "api-keys", name="deploy")).status == 400
    assert len(world.rows(Submission)) == 1  # The sign-in's.

    await post(api, "api-keys/remove", name="deploy")

    assert shown_once(await root.submit(form, "api-keys", name="deploy"))


async def test_a_form_that_is_opened_anew_acts_anew(root):
    async def make_token():
        path = "policy/registration-token"
        return shown_once(await root.submit(await open_form(root, path), path, step="confirm"))

    assert await make_token() != await make_token()


async def test_signing_out_and_in_again_work_from_pages_that_the_browser_kept(alice):
    sign_in_page = await alice.get("/account")
    await alice.sign_in(sign_in_page)
    account_page = await alice.get("/account")

    for _ in range(2):
        await alice.submit(account_page, "/sign-out")
        assert (await alice.get("/account")).has_form("/sign-in")
        assert (await alice.sign_in(sign_in_page)).status == 303
        assert "Your account" in (await alice.get("/account")).text


async def slowly(http, url, meanwhile, body, content_type):
    """Post a body that arrives only after `meanwhile` has been awaited."""

    async def chunks():
        yield body[:1].encode()
        await meanwhile
        yield body[1:].encode()

    return await http.post(url, content=chunks(), headers={"content-type": content_type})


async def test_a_form_that_is_on_its_way_does_nothing_once_the_account_is_recovered(world, root, api, client):
    async def send_during_recovery(page, action, **changes):
        url, fields = page.form(action)
        recovery = post(api, "users/recover", name="root", revoke=True)
        body = urlencode(fields | changes, doseq=True)
        return await slowly(root.http, url, recovery, body, "application/x-www-form-urlencoded")

    made_key = await send_during_recovery(await open_form(root, "api-keys"), "api-keys", name="thief", role="admin")
    world.manage(users.set_password, "root", password_hash(PASSWORD))
    allowed = await send_during_recovery(await root.open(client.authorization_url()), "/consent", decision="allow")

    assert made_key.status_code == 403
    assert "thief" not in world.dump()
    assert allowed.status_code == 400
    assert world.rows(Grant) == []


async def test_an_api_request_that_is_on_its_way_does_nothing_once_its_key_is_removed(world, api):
    removal = post(world.api(), "api-keys/remove", name="admin 0")

    answer = await slowly(api, "/groups", removal, '{"name": "thieves"}', "application/json")

    assert answer.status_code == 401
    assert "thieves" not in world.dump()


@pytest.mark.sql
async def test_an_idempotency_key_makes_an_api_request_act_once_for_each_api_key(world, api, time):
    async def add_client(http, name="Wiki", query=""):
        body = {"name": name, "redirect_uris": [CALLBACK]}
        return await http.post(f"/clients{query}", json=body, headers={"idempotency-key": "job-1"})

    assert (await add_client(api, query="?dry_run=true")).json()["dry_run"]
    assert (await add_client(api, name="")).status_code == 400
    answers = [*await asyncio.gather(add_client(api), add_client(api)), await add_client(api)]

    [body] = {answer.text for answer in answers}
    assert json.loads(body)["secrets"]["client_secret"] not in world.dump()
    assert (await add_client(api, name="Other")).status_code == 422
    assert (await add_client(world.api())).json()["id"] != json.loads(body)["id"]
    time.advance(301)
    assert (await add_client(api)).status_code == 409
    assert len((await api.get("/clients")).json()["items"]) == 2


async def test_an_api_key_that_is_demoted_or_replaced_gets_no_earlier_answer(world, api):
    keys = {name: (await post(api, "api-keys", name=name, role="admin"))["secrets"]["key"] for name in "ab"}

    async def invite(name, key):
        headers = {"authorization": f"Bearer {key}", "idempotency-key": "1"}
        return await api.post("/users", json={"name": name}, headers=headers)

    for name, key in keys.items():
        assert (await invite(name, key)).status_code == 200
    await post(api, "api-keys/set", name="a", role="viewer")
    replacement = (await post(api, "api-keys/rotate", name="b"))["secrets"]["key"]

    assert (await invite("a", keys["a"])).status_code == 403
    assert (await invite("b", keys["b"])).status_code == 401
    assert "already a user" in (await invite("b", replacement)).text
