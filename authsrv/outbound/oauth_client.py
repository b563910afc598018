"""authsrv as an OAuth client of the identity providers, services and workload issuers that an admin configured."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import quote, urlencode

from cachetools import TTLCache

from authsrv import clock
from authsrv.outbound.fetch import SPENDING_DEADLINE, Fetcher, FetchError
from authsrv.outbound.fetched_reply import FetchedReply
from authsrv.protocol import jsontext, text, urls
from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.oauth import code_flow, jwt
from authsrv.protocol.reasons import Reason

CACHED_FOR = 600
KEY_REFETCH_INTERVAL = 10

ServerKind = Literal["identity provider", "service", "workload issuer"]
_UNREACHABLE: dict[ServerKind, Reason] = {
    "identity provider": "identity provider unreachable",
    "service": "service unreachable",
    "workload issuer": "workload issuer unreachable",
}
_ANSWERED_WRONGLY: dict[ServerKind, Reason] = {
    "identity provider": "identity provider answered wrongly",
    "service": "service answered wrongly",
    "workload issuer": "workload issuer answered wrongly",
}


@dataclass(frozen=True)
class RemoteServer:
    """A server that we send requests to, and the refusals that name it when those fail."""

    label: str
    kind: ServerKind
    private: bool
    """Whether it may be at a private address, or use plain http."""

    def unreachable(self, detail: str, remedy: str = "") -> Refusal:
        """Build the refusal for a failure that is probably temporary."""
        return Refusal(
            "temporarily_unavailable",
            f"{self.label} cannot be reached just now. Try again shortly.",
            reason=_UNREACHABLE[self.kind],
            remedy=remedy or "Check that it is up. If it is on a private network, allow that in its settings.",
            detail=detail,
            status=503,
            retry_after=10,
        )

    def bad_response(self, detail: str, remedy: str = "", sent: str = "", expected: str = "") -> Refusal:
        """Build the refusal for an answer that cannot be used."""
        return Refusal(
            "server_error",
            f"{self.label} gave an answer that cannot be used. Tell your admin.",
            reason=_ANSWERED_WRONGLY[self.kind],
            remedy=remedy or f"Compare the {self.kind}'s settings here with the app that is registered there.",
            detail=detail,
            sent=sent,
            expected=expected,
            status=502,
        )

    def check_iss(self, sent: str | None, issuer: str, metadata: Mapping[str, Any]) -> None:
        if not code_flow.is_from_issuer(sent, issuer, metadata):
            detail = "the answer does not name the issuer that the user was sent to"
            raise self.bad_response(detail, sent=sent or "", expected=issuer)


@dataclass(frozen=True)
class Registration:
    """Our client credentials at a remote server, and how to send them."""

    client_id: str
    secret: str | None = field(repr=False)
    by_basic: bool
    """Send the secret by HTTP Basic, rather than in the body."""
    in_json: bool = False
    """When the credentials go in the body, encode the body as JSON, rather than as a form."""

    @classmethod
    def at(cls, metadata: Mapping[str, Any], client_id: str, secret: str | None) -> "Registration":
        """Choose the authentication method from the server's metadata."""
        # RFC 8414 §2: a server that lists no method takes Basic.
        methods = metadata.get("token_endpoint_auth_methods_supported")
        by_basic = not isinstance(methods, list) or "client_secret_basic" in methods
        return cls(client_id, secret, by_basic)

    def sign(self, form: Mapping[str, str]) -> tuple[dict[str, str], bytes]:
        """Return the headers and body of a request that sends `form` with our client credentials."""
        headers = {"accept": "application/json", "content-type": "application/x-www-form-urlencoded"}
        if self.secret and self.by_basic:
            credentials = f"{quote(self.client_id, safe='')}:{quote(self.secret, safe='')}"
            headers["authorization"] = f"Basic {base64.b64encode(credentials.encode()).decode()}"
            return headers, urlencode(form).encode()
        params = {**form, "client_id": self.client_id}
        if self.secret:
            params["client_secret"] = self.secret
        if self.in_json:
            headers["content-type"] = "application/json"
            return headers, jsontext.dumps(params)
        return headers, urlencode(params).encode()


@dataclass(eq=False)
class TokenRefusal(Refusal):
    """A remote token endpoint answered with an error."""

    remote_error: str = ""
    """The `error` code that it sent."""
    remote_description: str = field(default="", repr=False)
    remote_status: int = 400


def refuses_client(status: int, error: object) -> bool:
    """Version 1 of the official Python SDK says `unauthorized_client` of a client that it does not know."""
    return error == "invalid_client" or (error == "unauthorized_client" and status == 401)


class OAuthClient:
    """Sends requests to remote servers, and caches their metadata and keys. Use it only on the event loop's thread."""

    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._documents: TTLCache[tuple[str, bool], Any] = TTLCache(200, CACHED_FOR, clock.ticks)
        self._recently_fetched: TTLCache[str, bool] = TTLCache(200, KEY_REFETCH_INTERVAL, clock.ticks)

    async def ask(
        self,
        server: RemoteServer,
        url: str,
        headers: dict[str, str],
        body: bytes | None = None,
        method: str = "",
        seconds: float | None = None,
    ) -> FetchedReply:
        """Send a request and return the answer. Refuse if the server is unreachable, overloaded or failing."""
        try:
            answer = await self._fetcher.ask(url, headers, body, private=server.private, method=method, seconds=seconds)
        except FetchError as error:
            detail = f"{url}: {error.detail}"
            if error.transient:
                raise server.unreachable(detail, error.remedy) from None
            raise server.bad_response(detail) from None
        if _is_rate_limit(answer):
            remedy = "Its rate limit has been reached. Try later."
            raise server.unreachable(f"{url} answered with status {answer.status}", remedy)
        if answer.status == 408 or answer.status >= 500:
            raise server.unreachable(f"{url} answered with status {answer.status}")
        return answer

    async def json(
        self,
        server: RemoteServer,
        url: str,
        kind: type = dict,
        *,
        token: str = "",
        body: object = None,
        accept: str = "application/json",
    ) -> Any:
        """Get a JSON value of the type `kind`. If there is a `body`, it is posted as JSON."""
        headers = {"accept": accept}
        if token:
            headers["authorization"] = f"Bearer {token}"
        content = None
        if body is not None:
            headers["content-type"] = "application/json"
            content = jsontext.dumps(body)
        answer = await self.ask(server, url, headers, content)
        if answer.status != 200:
            raise server.bad_response(f"{url} answered with status {answer.status}")
        return _parse(server, url, answer, kind)

    async def _cached(self, server: RemoteServer, url: str, accept: str, *, refetch: bool = False) -> dict[str, Any]:
        """Return a JSON document, from the cache if possible. `refetch` accepts only a copy fetched moments ago."""

        async def download() -> None:
            self._recently_fetched[url] = True
            self._documents[url, server.private] = await self.json(server, url, accept=accept)

        if (url, server.private) not in self._documents or (refetch and url not in self._recently_fetched):
            await self._fetcher.once(f"upstream {server.private} {url}", download)
        document: dict[str, Any] = self._documents[url, server.private]
        return document

    async def metadata(self, server: RemoteServer, issuer: str, *endpoints: str, url: str = "") -> dict[str, Any]:
        """Return the server's metadata, after checking its issuer and that it has a usable URL for each endpoint.

        Its `issuer` may differ from ours by a final slash, and is the spelling that its tokens have.
        """
        url = url or f"{issuer.rstrip('/')}/.well-known/openid-configuration"
        document = await self._cached(server, url, "application/json")
        # RFC 8414 §3.3. The issuers of authentik and Auth0 end in a slash, which their discovery URLs do not show.
        if document.get("issuer") not in urls.with_and_without_slash(issuer):
            remedy = "Add it again, with its issuer spelt exactly as it spells it."
            raise server.bad_response("its metadata names another issuer", remedy, str(document.get("issuer")), issuer)
        for name in endpoints:
            try:
                if urls.parse(str(document.get(name))).scheme != "https" and not server.private:
                    raise InputError("it does not use https")
            except InputError as error:
                raise server.bad_response(f"the {name} in {url} is missing or cannot be used: {error}") from None
        return document

    async def keys(self, server: RemoteServer, jwks_uri: str, token: jwt.Unverified) -> list[jwt.Key]:
        """Return the keys that may have signed the token. If there are none, the key set is fetched again."""
        for refetch in (False, True):
            try:
                usable = jwt.public_keys(await self._cached(server, jwks_uri, jwt.KEY_SET_TYPES, refetch=refetch))
            except InputError as error:
                raise server.bad_response(f"{jwks_uri}: {error}") from None
            candidates = [key for key in usable if token.kid is None or key.get("kid") in (token.kid, None)]
            if candidates:
                break
        return [jwt.import_key(key) for key in candidates]

    async def token(self, server: RemoteServer, url: str, registration: Registration, **form: str) -> dict[str, Any]:
        """Send a token request and return the response. Raise `TokenRefusal` if it is an error response."""
        headers, body = registration.sign(form)
        answer = await self.ask(server, url, headers, body, seconds=SPENDING_DEADLINE)
        reply: dict[str, Any] = answer.json if answer.status == 400 else _parse(server, url, answer, dict)
        if answer.status not in (200, 201) or "error" in reply:  # GitHub and Slack send their errors with status 200.
            error = text.clean(str(reply.get("error")), 80)
            message = f"{reply.get('error')}: {reply.get('error_description', '')}"
            # An error message may quote the secret that was refused, and this one goes to the log.
            for sent_secret in (registration.secret, form.get("refresh_token"), form.get("code")):
                if sent_secret:
                    message = message.replace(sent_secret, "[a secret]")
            refusal = server.bad_response(f"{url} answered {answer.status} {message}")
            description = str(reply.get("error_description", ""))
            raise TokenRefusal(
                **vars(refusal), remote_error=error, remote_description=description, remote_status=answer.status
            )
        return reply


def _is_rate_limit(answer: FetchedReply) -> bool:
    """GitHub also answers with 403, and tells that apart from other refusals by one of these headers or its message."""
    if answer.status != 403:
        return answer.status == 429
    by_header = answer.headers.get("x-ratelimit-remaining") == "0" or "retry-after" in answer.headers
    return by_header or b"rate limit" in answer.body


def access_token(server: RemoteServer, reply: Mapping[str, Any]) -> str:
    """Return the access token from a token response. Refuse one that is not safe to put in an HTTP header."""
    token = reply.get("access_token")
    if not isinstance(token, str) or not token or not token.isascii() or not token.isprintable():
        raise server.bad_response("its token reply has no usable access_token")
    return token


def _parse(server: RemoteServer, url: str, answer: FetchedReply, kind: type) -> Any:
    try:
        value = jsontext.loads(answer.body)
    except InputError:
        value = None
    if not isinstance(value, kind):
        raise server.bad_response(
            f"{url} answered with status {answer.status}, and not with the JSON that was expected"
        )
    return value
