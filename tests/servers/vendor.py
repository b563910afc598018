"""A vendor's MCP server on the official SDK, with the SDK's own authorization server and dynamic registration.

With $PROVIDER, it takes that OpenID provider's tokens in place of its own. `POST /forget/WHAT` drops stored things.
"""

import os
import secrets
import time

import httpx
from mcp.server import MCPServer
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken, AuthorizationCode, RefreshToken, construct_redirect_uri
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.shared.auth import OAuthToken
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse

RESOURCE = os.environ["RESOURCE"]
ORIGIN = RESOURCE.removesuffix("/mcp")
STORED = {"clients": {}, "logins": {}, "codes": {}, "access_tokens": {}, "refresh_tokens": {}}
registrations = []


class OwnServer:
    async def get_client(self, client_id):
        return STORED["clients"].get(client_id)

    async def register_client(self, client_info):
        registrations.append(client_info.client_id)
        STORED["clients"][client_info.client_id] = client_info

    async def authorize(self, client, params):
        login = secrets.token_hex(8)
        STORED["logins"][login] = client, params
        return f"{ORIGIN}/login/{login}"

    async def load_authorization_code(self, client, authorization_code):
        return STORED["codes"].pop(authorization_code, None)

    async def load_refresh_token(self, client, refresh_token):
        return STORED["refresh_tokens"].pop(refresh_token, None)

    async def load_access_token(self, token):
        return STORED["access_tokens"].get(token)

    async def exchange_authorization_code(self, client, authorization_code):
        return issue(authorization_code)

    async def exchange_refresh_token(self, client, refresh_token, scopes):
        return issue(refresh_token)


def issue(grant):
    same = grant.model_dump(include={"client_id", "scopes", "resource", "subject"})
    access = AccessToken(token=secrets.token_hex(20), **same)
    refresh = RefreshToken(token=secrets.token_hex(20), **same)
    STORED["access_tokens"][access.token] = access
    STORED["refresh_tokens"][refresh.token] = refresh
    return OAuthToken(access_token=access.token, refresh_token=refresh.token, expires_in=3600)


class Introspection:
    async def verify_token(self, token):
        async with httpx.AsyncClient(trust_env=False, auth=("authsrv-client", "upstream-s3cret")) as http:
            found = (await http.post(f"{os.environ['PROVIDER']}/token/introspection", data={"token": token})).json()
        if not found["active"]:
            return None
        about = {"client_id": found["client_id"], "resource": found.get("aud"), "subject": found["sub"]}
        return AccessToken(token=token, scopes=found["scope"].split(), **about)


checks = {"resource_server_url": RESOURCE, "required_scopes": ["read"], "validate_token_resource": True}
if "PROVIDER" in os.environ:
    auth = AuthSettings(issuer_url=os.environ["PROVIDER"], **checks)
    server = MCPServer("tracker", auth=auth, token_verifier=Introspection())
else:
    registration = ClientRegistrationOptions(enabled=True, valid_scopes=["read", "write"])
    auth = AuthSettings(issuer_url=ORIGIN, client_registration_options=registration, **checks)
    server = MCPServer("tracker", auth=auth, auth_server_provider=OwnServer())


@server.tool()
def whoami() -> str:
    return get_access_token().subject


@server.custom_route("/login/{login}", ["GET"])
async def log_in(request):
    if "user" not in request.query_params:
        return HTMLResponse('<form><input name="user" aria-label="Who"><button>Go on</button></form>')
    client, params = STORED["logins"].pop(request.path_params["login"])
    if not request.query_params["user"]:
        return RedirectResponse(
            construct_redirect_uri(str(params.redirect_uri), error="access_denied", state=params.state)
        )
    code = AuthorizationCode(
        code=secrets.token_hex(20),
        expires_at=time.time() + 60,
        client_id=client.client_id,
        subject=request.query_params["user"],
        **params.model_dump(exclude={"state"}),
    )
    STORED["codes"][code.code] = code
    return RedirectResponse(construct_redirect_uri(str(params.redirect_uri), code=code.code, state=params.state))


@server.custom_route("/forget/{what}", ["POST"])
async def forget(request):
    for what in request.path_params["what"].split(","):
        STORED[what].clear()
    return JSONResponse({"registrations": len(registrations)})


app = server.streamable_http_app()
