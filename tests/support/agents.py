"""Each grant type, set up as an operator would, with a function that asks for a token."""

import secrets

import httpx
from joserfc import jwt
from joserfc.jwk import ECKey

from authsrv import clock
from authsrv.protocol import secret
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth import grant_types
from authsrv.server.manage.apps import workloads
from authsrv.server.manage.people import providers
from authsrv.server.manage.servers import resources
from authsrv.server.oauth.token import command_line_tokens
from tests.support.apps import present
from tests.support.upstream import CLIENT_ID, Upstream, put
from tests.support.world import RESOURCE

FRONT = "https://front.test/mcp"
JOB = "repo:acme/site:ref:refs/heads/main"


def proof(key, url, method="POST", token=None, header=None, **changes):
    claims = {
        "jti": secrets.token_hex(8),
        "htm": method,
        "htu": url,
        "iat": int(clock.now()),
        "ath": token and secret.digest(token),
    }
    header = {"typ": "dpop+jwt", "alg": "ES256", "jwk": key.as_dict(private=False)} | (header or {})
    return {"dpop": jwt.encode(header, present(claims | changes), key)}


def new_key():
    return ECKey.generate_key("P-256")


async def start_device(client, **params):
    return await client.post("/device_authorization", **{"resource": client.resource} | params)


async def type_code(person, code):
    answer = await person.submit(await person.open("/device"), "/device", user_code=code)
    return await person.get(answer.location) if answer.location else answer


def poll(client, started):
    return client.post("/token", grant_type=grant_types.DEVICE, device_code=started["device_code"])


class Enterprise(Upstream):
    def __init__(self, world, client, **options):
        super().__init__(world.stack)
        self.world = world
        self.client = client
        self.configure(**options)

    def configure(self, **options):
        vouch = {"vouch_clients": [self.client.id], "vouch_resources": [RESOURCE], "allow_private": True}
        put(
            self.world,
            providers,
            providers.NewProvider("corp", CLIENT_ID, "upstream-s3cret", issuer=self.issuer, **vouch | options),
        )

    def id_jag(self, key=None, typ="oauth-id-jag+jwt", **changes):
        claims = {
            "aud": self.client.issuer,
            "sub": "a1",
            "client_id": self.client.id,
            "jti": "1",
            "resource": self.client.resource,
        }
        return self.sign(claims | changes, key, typ=typ)

    def ask(self, assertion=None, **params):
        return self.client.post(
            "/token", **{"grant_type": grant_types.JWT_BEARER, "assertion": assertion or self.id_jag()} | params
        )


class Platform(Upstream):
    def __init__(self, world, **options):
        super().__init__(world.stack)
        usual = {
            "preset": "github-actions",
            "issuer": self.issuer,
            "claims": {"sub": ["repo:acme/*"]},
            "allow_private": True,
        }
        self.world = world
        put(
            world,
            workloads,
            workloads.NewWorkload("ci", resources=[RESOURCE], scopes=["notes:read"], **usual | options),
        )

    def ask(self, key=None, params=None, **changes):
        assertion = self.sign({"aud": self.world.issuer, "sub": JOB, "jti": "1"} | changes, key)
        return self.world.http.post(
            "/token", data={"grant_type": grant_types.JWT_BEARER, "assertion": assertion} | (params or {})
        )


def exchange(world, resource_secret, token, resource=RESOURCE, **params):
    form = {
        "grant_type": grant_types.EXCHANGE,
        "subject_token": token,
        "subject_token_type": grant_types.ACCESS_TOKEN,
        "resource": resource,
    }
    return world.http.post(
        "/token", data=present(form | params), headers={"authorization": f"Bearer {resource_secret}"}
    )


async def personal_token(world, person, **fields):
    world.manage(resources.change, RESOURCE, personal_tokens=True)
    await person.open("/account")
    made = await person.submit(
        await person.get(f"/account/tokens?resource={RESOURCE}"), "/tokens", **{"label": "cron"} | fields
    )
    return next((word for word in made.text.split() if word.startswith("authsrv_pat_")), made.text)


def command_line_token(world, name):
    """What `authsrv token --user` gives, as a token endpoint's response would have it."""
    try:
        reply = world.instance.database.write_now(
            lambda db: command_line_tokens.issue(db, world.instance, "cli", RESOURCE, name, ["notes:write"])
        )
    except InputError as error:
        return httpx.Response(400, json={"error": "invalid_grant", "error_description": str(error)})
    return httpx.Response(200, json=reply)
