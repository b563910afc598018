"""Signing in to an MCP server as a public client, by browser or by device code."""

import asyncio
import socket
import threading
import webbrowser
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from authsrv.outbound.fetched_reply import FetchedReply
from authsrv.outbound.remote import Remote
from authsrv.outbound.survey import Survey, strings
from authsrv.protocol import secret, text, urls
from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.oauth import code_flow, grant_types
from authsrv.protocol.oauth.code_flow import CodeFlow
from authsrv.protocol.oauth.params import Params

BROWSER_TIMEOUT = 300
REDIRECT_URI = "http://127.0.0.1{}/callback"
_DONE_RESPONSE = b"HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nConnection: close\r\n\r\nYou can close this page."
_NOT_FOUND_RESPONSE = b"HTTP/1.1 404 Not Found\r\nConnection: close\r\n\r\n"
_DEVICE_TIMEOUT = 1800

Say = Callable[[str], None]
"""Shows a message to the person who is signing in."""


@dataclass
class Login:
    survey: Survey
    remote: Remote
    client_id: str
    registration: dict[str, Any]
    """The registration response. It is empty unless we registered a client for this sign-in."""
    authorization_response: Params | None = None

    @classmethod
    def at(cls, survey: Survey, client_id: str = "") -> "Login":
        """Prepare to sign in to a surveyed server.

        Refuse metadata that names another resource or issuer (RFC 9728 §7.3, RFC 8414 §3.3). It could trick us into
        giving this server a token that is meant for another.
        """
        if not survey.server_metadata or survey.issuer_remote is None:
            last = [survey.initial_reply, *survey.resource_replies, *survey.issuer_replies][-1]
            raise InputError(f"discovery failed: {last}. `authsrv check` says how to fix it")
        same_issuer = survey.endpoint("issuer").rstrip("/") == survey.issuer.rstrip("/")
        if not same_issuer or not urls.covers(str(survey.resource_metadata.get("resource")), survey.url):
            raise InputError("the metadata names another resource or issuer. `authsrv check` says how to fix it")
        return cls(survey, survey.issuer_remote, client_id, {})

    @property
    def resource(self) -> str:
        return str(self.survey.resource_metadata["resource"])

    async def post(self, endpoint: str, **form: str) -> FetchedReply:
        """Post a form, with our client credentials, to the endpoint that has this name in the server's metadata."""
        credentials = {"client_id": self.client_id}
        if client_secret := self.registration.get("client_secret"):
            credentials["client_secret"] = str(client_secret)
        return await self.remote.request("POST", self.survey.endpoint(endpoint), form=credentials | form)

    async def _register(self, name: str, redirect_uri: str, grant_type: str) -> None:
        """Register a public client, unless a client id was given."""
        if self.client_id:
            return
        if not self.survey.endpoint("registration_endpoint"):
            raise InputError("the server takes no registrations; give a public client as --client-id")
        metadata: dict[str, Any] = {
            "client_name": name,
            "redirect_uris": [redirect_uri],
            "grant_types": list(dict.fromkeys((grant_types.CODE, grant_type, grant_types.REFRESH))),
            "token_endpoint_auth_method": "none",
            "application_type": "native",
        }
        reply = await self.remote.request("POST", self.survey.endpoint("registration_endpoint"), json=metadata)
        if not isinstance(reply.json.get("client_id"), str):
            raise InputError(f"registration failed: {reply}")
        self.client_id = reply.json["client_id"]
        self.registration = reply.json

    async def unregister(self) -> bool:
        """Delete the client that we registered, if any (RFC 7592). Return False if it remains."""
        if not self.registration:
            return True
        uri = self.registration.get("registration_client_uri")
        token = self.registration.get("registration_access_token")
        if not isinstance(uri, str) or not is_safe_token(token):
            return False
        reply = await self.remote.request("DELETE", uri, {"authorization": f"Bearer {token}"})
        return reply.status in (200, 204)

    def _resource_and_scope(self, scopes: Sequence[str]) -> dict[str, str]:
        """Request the challenge's scopes and those given. If there are none, request all that the resource lists."""
        names = [*self.survey.challenge.get("scope", "").split(), *scopes]
        if not names:
            names = strings(self.survey.resource_metadata.get("scopes_supported"))
        params = {"resource": self.resource}
        if scope := " ".join(dict.fromkeys(names)):
            params["scope"] = scope
        return params

    async def by_browser(
        self, name: str, scopes: Sequence[str], say: Say, *, offline: bool = False, unsafe_without_iss: bool = False
    ) -> dict[str, Any]:
        """Run the authorization code flow, and return the token response. `offline` asks for a refresh token."""
        access_params = self._resource_and_scope(scopes)
        if offline and "offline_access" in self.survey.listed("scopes_supported"):
            access_params["scope"] = f"{access_params.get('scope', '')} offline_access".strip()
            access_params["prompt"] = "consent"  # OpenID Connect Core §11 requires this with offline_access.
        with socket.create_server(("127.0.0.1", 0)) as listener:
            redirect_uri = REDIRECT_URI.format(f":{listener.getsockname()[1]}")
            await self._register(name, redirect_uri, grant_types.CODE)
            flow = CodeFlow(self.client_id, redirect_uri, state=secret.new(), verifier=secret.new())
            url = flow.authorization_url(
                _require_web_url(self.survey.endpoint("authorization_endpoint")), access_params
            )
            say(f"Sign in at {url}\nIf the page shows an error, follow its link back to the app, or press Ctrl-C.")
            response = await _wait_for_browser(listener, url, flow.state)
        self.authorization_response = response
        iss = response.get("iss")
        if not code_flow.is_from_issuer(iss, self.survey.endpoint("issuer"), self.survey.server_metadata):
            if iss:
                raise InputError("the answer came from another issuer")
            if not unsafe_without_iss:
                raise InputError("the answer does not name its issuer, though the server's metadata says that it will")
        if not response.get("code"):
            raise InputError(
                f"the sign-in was refused: {response.get('error')}. {response.get('error_description') or ''}"
            )
        reply = await self.post("token_endpoint", resource=self.resource, **flow.token_request(response))
        return _require_tokens(reply)

    async def by_device(
        self, name: str, scopes: Sequence[str], show: Callable[[str, str, str], None]
    ) -> dict[str, Any]:
        """Run the device flow (RFC 8628), and return the token response.

        `show` is given the user code, the page at which to type it, and a link that includes the code.
        """
        if not self.survey.endpoint("device_authorization_endpoint"):
            raise InputError("the server does not offer the device grant")
        await self._register(name, REDIRECT_URI.format(""), grant_types.DEVICE)
        reply = await self.post("device_authorization_endpoint", **self._resource_and_scope(scopes))
        authorization = reply.json
        if reply.status != 200 or "device_code" not in authorization:
            raise InputError(f"the device grant was refused: {reply}")
        user_code = text.clean(str(authorization.get("user_code")), 40)
        page = _require_web_url(str(authorization.get("verification_uri")))
        link = _require_web_url(str(authorization.get("verification_uri_complete") or page))
        show(user_code, page, link)

        device_code = str(authorization["device_code"])
        interval = 5
        if type(authorization.get("interval")) is int:
            interval = min(max(authorization["interval"], 1), 60)
        for _ in range(_DEVICE_TIMEOUT // interval):
            await asyncio.sleep(interval)
            reply = await self.post("token_endpoint", grant_type=grant_types.DEVICE, device_code=device_code)
            error = reply.json.get("error")
            if error == "slow_down":
                interval += 5
            keep_polling = error in ("authorization_pending", "slow_down") or reply.status in (0, 429, 503)
            if not keep_polling:
                break
        return _require_tokens(reply)


def is_safe_token(value: object) -> bool:
    """Tell whether a value can go in a header and on a terminal: it must be printable ASCII with no spaces."""
    return isinstance(value, str) and value != "" and value.isascii() and value.isprintable() and " " not in value


def _require_tokens(reply: FetchedReply) -> dict[str, Any]:
    if reply.status != 200 or not is_safe_token(reply.json.get("access_token")):
        raise InputError(f"no token was issued: {reply}")
    return reply.json


def _require_web_url(unverified: str) -> str:
    """Refuse a URL with another scheme. The system would open it, and so run a program of the server's choosing."""
    urls.parse_server(unverified, "a page to sign in at")
    return unverified


async def _wait_for_browser(listener: socket.socket, url: str, state: str) -> Params:
    """Open `url` in the browser, and return the parameters of the redirect that comes back with our `state`."""
    response: asyncio.Future[Params] = asyncio.get_running_loop().create_future()

    async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError, IndexError, Refusal, asyncio.LimitOverrunError), closing(writer):
            async with asyncio.timeout(10):
                head = await reader.readuntil(b"\r\n\r\n")
            request_target = head.split(b" ")[1]
            params = Params.parse(request_target.partition(b"?")[2])
            state_matches = secret.same(params.get("state") or "", state)
            writer.write(_DONE_RESPONSE if state_matches else _NOT_FOUND_RESPONSE)
            if state_matches and not response.done():
                response.set_result(params)

    server = await asyncio.start_server(handle_connection, sock=listener.dup())
    try:
        # With some browsers, such as the text-mode ones, `webbrowser.open` blocks until the browser exits.
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
        async with asyncio.timeout(BROWSER_TIMEOUT):
            return await response
    except TimeoutError:
        raise InputError(f"nobody signed in within {text.describe_duration(BROWSER_TIMEOUT)}") from None
    finally:
        server.close()
