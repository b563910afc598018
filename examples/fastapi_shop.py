"""A FastAPI app with its own users and organizations, which serves MCP beside its pages.

authsrv provider add shop --app http://localhost:8000/mcp-login
authsrv resource add http://localhost:8000/mcp --sign-in shop
APP_SECRET=... uvicorn fastapi_shop:app --port 8000
"""

import asyncio
import logging
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from html import escape
from typing import Annotated
from urllib.parse import urlencode

from fastapi import Depends, FastAPI, Form, HTTPException, Request
from fastapi.responses import HTMLResponse, RedirectResponse
from mcp.server import MCPServer
from mcp.server.transport_security import TransportSecuritySettings
from starlette.middleware.sessions import SessionMiddleware

from authsrv.guard import Guard, OwnLogin, UnreachableError, caller

ISSUER = os.environ.get("ISSUER", "http://localhost:9000")
RESOURCE = os.environ.get("RESOURCE", "http://localhost:8000/mcp")

# These stand for the app's database.
passwords = {"demo": secrets.token_urlsafe(12)}
roles = {"demo": {"acme": "owner", "globex": "guest"}}
orders = {"acme": ["40 anvils"], "globex": ["12 globes"]}
pending_revocations: list[tuple[str, str]] = []
print(f"Sign in as demo with the password {passwords['demo']}", flush=True)

own_login = OwnLogin(issuer=ISSUER, provider="shop", secret=os.environ["APP_SECRET"])
mcp = MCPServer("shop")


async def send_revocations() -> None:
    """Tell authsrv of each membership that has ended, however long it is down."""
    while True:
        try:
            while pending_revocations:
                user, organization = pending_revocations[0]
                await own_login.arevoke(subject=user, organization=organization)
                pending_revocations.pop(0)
        except Exception as error:
            logging.warning("A revocation is kept for the next try: %s", error)
        await asyncio.sleep(0.5)


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    sending = asyncio.create_task(send_revocations())
    async with mcp.session_manager.run():
        yield
    sending.cancel()


app = FastAPI(lifespan=lifespan)
app.add_middleware(SessionMiddleware, secret_key=secrets.token_urlsafe())
app.add_middleware(Guard, issuer=ISSUER, resource=RESOURCE, other_paths="pass")
any_host = TransportSecuritySettings(enable_dns_rebinding_protection=False)
app.mount("/mcp", mcp.streamable_http_app(streamable_http_path="/", transport_security=any_host))


@mcp.tool()
def list_orders() -> list[str]:
    """List the orders of the organization that this connection is for."""
    who = caller()
    # The membership is checked too, since authsrv cannot end a grant while it is down.
    return orders[who.organization] if who.organization in roles[who.external_id] else []


@mcp.tool()
def whoami() -> str:
    """Say who is signed in, and in what role."""
    who = caller()
    return f"{who.external_id}, {who.claims['ext']['role']} of {who.organization}"


def signed_in_user(request: Request) -> str:
    if "user" not in request.session:
        request.session["next"] = f"{request.url.path}?{urlencode(request.query_params)}"
        raise HTTPException(303, headers={"location": "/sign-in"})
    return request.session["user"]


User = Annotated[str, Depends(signed_in_user)]


@app.exception_handler(UnreachableError)
def authsrv_is_down(request: Request, error: UnreachableError) -> HTMLResponse:
    return HTMLResponse("Connecting apps does not work just now. Try again in a minute.", 503)


@app.get("/mcp-login")
async def mcp_login(user: User, login: str = "") -> RedirectResponse:
    """authsrv sends the browser here whenever an MCP client asks for access."""
    organizations = [{"id": id_, "name": id_.title(), "claims": {"role": role}} for id_, role in roles[user].items()]
    if not organizations:
        return RedirectResponse(await own_login.adecline(login, "Join an organization first."))
    return RedirectResponse(await own_login.acomplete(login, subject=user, username=user, organizations=organizations))


@app.post("/leave")
async def leave(user: User, organization: Annotated[str, Form()]) -> RedirectResponse:
    if roles[user].pop(organization, None):
        pending_revocations.append((user, organization))  # In a real database, in the same transaction.
    return RedirectResponse("/", 303)


@app.get("/", response_class=HTMLResponse)
def home(user: User) -> str:
    buttons = [f'<button name="organization" value="{id_}">Leave {id_}</button>' for id_ in map(escape, roles[user])]
    return f'<form method="post" action="/leave">{" ".join(buttons)}</form>'


@app.get("/sign-in", response_class=HTMLResponse)
def sign_in_page() -> str:
    return """<form method="post" action="/sign-in">
      <label>User name <input name="username"></label>
      <label>Password <input name="password" type="password"></label>
      <button>Sign in</button>
    </form>"""


@app.post("/sign-in")
def sign_in(request: Request, username: Annotated[str, Form()], password: Annotated[str, Form()]) -> RedirectResponse:
    if username not in passwords or not secrets.compare_digest(password.encode(), passwords[username].encode()):
        raise HTTPException(403, "Wrong user name or password")
    request.session["user"] = username
    return RedirectResponse(request.session.pop("next", "/"), 303)
