"""FakeIssuer, with which an author tests a guarded server."""

from fastapi import FastAPI
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from authsrv.guard import Guard, Verifier, caller, exchange_token
from authsrv.guard.testing import FakeIssuer
from examples import with_fastapi
from tests.support.apps import claims_of
from tests.support.guarded import bearer
from tests.support.world import ISSUER, RESOURCE


def test_an_author_tests_with_made_up_callers():
    with FakeIssuer(with_fastapi.app) as issuer, TestClient(with_fastapi.app) as http:
        token = issuer.token("carol", scopes=["notes:read"], groups=["eng"])
        assert http.get("/me", headers=bearer(token)).json() == {"username": "carol", "groups": ["eng"]}
        assert http.get("/me", headers=issuer.headers("carol")).status_code == 403
        issuer.revoke(token)
        assert http.get("/me", headers=bearer(token)).status_code == 401
        assert http.get("/health", headers=bearer(token)).status_code == 200


def test_it_takes_over_a_guard_that_has_already_started():
    app = FastAPI()
    app.add_middleware(Guard, issuer=ISSUER, resource=RESOURCE)

    @app.get("/me")
    def me():
        return caller().username

    with TestClient(app) as http:
        for username in ("alice", "bob"):  # Each FakeIssuer has its own key, so the guard must forget the last one's.
            with FakeIssuer(app) as issuer:
                assert http.get("/me", headers=issuer.headers(username)).json() == username


async def test_it_answers_every_guard_and_verifier_in_the_process(stack):
    guard = Guard(PlainTextResponse(""), issuer=ISSUER, resource=RESOURCE)
    verifier = Verifier(issuer=ISSUER, resource=RESOURCE)
    stack.push_async_callback(verifier.aclose)

    with FakeIssuer(guard) as issuer:
        token = issuer.token("alice")
        assert (await verifier.verify_token(token)).subject == "alice"
        issuer.revoke(token)
        assert await verifier.verify_token(token) is None


def test_it_allows_every_exchange():
    app = FastAPI()
    app.add_middleware(Guard, issuer=ISSUER, resource=RESOURCE, secret="authsrv_rs_test")

    @app.get("/exchanged")
    async def exchanged():
        return claims_of(await exchange_token("https://wiki.test/mcp", ["wiki:read"]))

    with FakeIssuer(app) as issuer, TestClient(app) as http:
        claims = http.get("/exchanged", headers=issuer.headers("carol", groups=["eng"])).json()

    expected = {"aud": "https://wiki.test/mcp", "scope": "wiki:read", "username": "carol", "act": {"sub": RESOURCE}}
    assert claims.items() >= (expected | {"groups": ["eng"]}).items()
