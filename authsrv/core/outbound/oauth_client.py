"""authsrv as a client of other people's OAuth servers. An admin chose each of them."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import quote, urlencode

from cachetools import TTLCache

from authsrv import clock
from authsrv.core.outbound.fetch import Answer, Fetcher, FetchError
from authsrv.protocol import jsontext, jwt, text, urls
from authsrv.protocol.errors import InputError, Refusal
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
    """Whom we are talking to."""

    label: str
    kind: ServerKind
    private: bool

    def down(self, detail: str) -> Refusal:
        return Refusal(
            "temporarily_unavailable",
            f"{self.label} cannot be reached just now. Try again shortly.",
            reason=_UNREACHABLE[self.kind],
            remedy="Check that it is up. If it is on a private network, allow that in its settings.",
            detail=detail,
            status=503,
            retry_after=10,
        )

    def wrong(self, detail: str, remedy: str = "", sent: str = "", expected: str = "") -> Refusal:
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


@dataclass(frozen=True)
class Registration:
    """Our client at that server."""

    client_id: str
    secret: str | None = field(repr=False)
    by_basic: bool
    in_json: bool = False

    @classmethod
    def at(cls, metadata: Mapping[str, Any], client_id: str, secret: str | None) -> "Registration":
        # RFC 8414 §2: a server that lists no method takes Basic.
        methods = metadata.get("token_endpoint_auth_methods_supported")
        return cls(client_id, secret, not isinstance(methods, list) or "client_secret_basic" in methods)

    def sign(self, form: Mapping[str, str]) -> tuple[dict[str, str], bytes]:
        headers = {"accept": "application/json", "content-type": "application/x-www-form-urlencoded"}
        if self.secret and self.by_basic:
            pair = f"{quote(self.client_id, safe='')}:{quote(self.secret, safe='')}"
            return headers | {"authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}, urlencode(
                form
            ).encode()
        proof = {"client_id": self.client_id} | ({"client_secret": self.secret} if self.secret else {})
        if self.in_json:
            return headers | {"content-type": "application/json"}, jsontext.dumps({**form, **proof})
        return headers, urlencode({**form, **proof}).encode()


@dataclass(eq=False)
class TokenRefusal(Refusal):
    upstream_error: str = ""


class OAuthClient:
    """For the event loop's thread only."""

    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._documents: TTLCache[tuple[str, bool], Any] = TTLCache(200, CACHED_FOR, clock.ticks)
        self._just_fetched: TTLCache[str, bool] = TTLCache(200, KEY_REFETCH_INTERVAL, clock.ticks)

    async def ask(
        self, site: RemoteServer, url: str, headers: dict[str, str], body: bytes | None = None, method: str = ""
    ) -> Answer:
        try:
            answer = await self._fetcher.ask(url, headers, body, private=site.private, method=method)
        except FetchError as error:
            raise (site.down if error.transient else site.wrong)(f"{url}: {error.detail}") from None
        if answer.status in (408, 429) or answer.status >= 500:
            raise site.down(f"{url} answered with status {answer.status}")
        return answer

    async def json(
        self, site: RemoteServer, url: str, kind: type = dict, *, token: str = "", body: object = None
    ) -> Any:
        headers = {"accept": "application/json"} | ({"authorization": f"Bearer {token}"} if token else {})
        headers |= {} if body is None else {"content-type": "application/json"}
        answer = await self.ask(site, url, headers, None if body is None else jsontext.dumps(body))
        if answer.status != 200:
            raise site.wrong(f"{url} answered with status {answer.status}")
        return _parse(site, url, answer, kind)

    async def _cached(self, site: RemoteServer, url: str, *, anew: bool = False) -> dict[str, Any]:
        async def download() -> None:
            self._just_fetched[url] = True
            self._documents[url, site.private] = await self.json(site, url)

        if (url, site.private) not in self._documents or (anew and url not in self._just_fetched):
            await self._fetcher.once(f"upstream {site.private} {url}", download)
        document: dict[str, Any] = self._documents[url, site.private]
        return document

    async def metadata(self, site: RemoteServer, issuer: str, *endpoints: str, url: str = "") -> dict[str, Any]:
        """Its discovery document, which must have these members."""
        url = url or f"{issuer.rstrip('/')}/.well-known/openid-configuration"
        found = await self._cached(site, url)
        if found.get("issuer") != issuer:  # RFC 8414 §3.3
            remedy = "Add it again, with its issuer spelt exactly as it spells it."
            raise site.wrong("its metadata names another issuer", remedy, str(found.get("issuer")), issuer)
        for name in endpoints:
            try:
                if urls.parse(str(found.get(name))).scheme != "https" and not site.private:
                    raise InputError("it does not use https")
            except InputError as error:
                raise site.wrong(f"the {name} in {url} is missing or cannot be used: {error}") from None
        return found

    async def keys(self, site: RemoteServer, jwks_uri: str, token: jwt.Unverified) -> list[jwt.Key]:
        """Those that may have signed the token. An unknown kid causes a fetch, but only now and then."""
        for anew in (False, True):
            try:
                usable = jwt.public_keys(await self._cached(site, jwks_uri, anew=anew))
            except InputError as error:
                raise site.wrong(f"{jwks_uri}: {error}") from None
            if found := [key for key in usable if token.kid is None or key.get("kid") in (token.kid, None)]:
                break
        return [jwt.import_key(key) for key in found]

    async def token(self, site: RemoteServer, url: str, us: Registration, **form: str) -> dict[str, Any]:
        answer = await self.ask(site, url, *us.sign(form))
        reply: dict[str, Any] = _parse(site, url, answer, dict)
        if answer.status != 200 or "error" in reply:  # GitHub and Slack send their errors with status 200.
            error, said = (
                text.clean(str(reply.get("error")), 80),
                f"{reply.get('error')}: {reply.get('error_description', '')}",
            )
            for sent in filter(None, (us.secret, form.get("refresh_token"), form.get("code"))):
                said = said.replace(sent, "[a secret]")  # Some servers quote what they refuse.
            refusal = site.wrong(f"{url} answered {answer.status} {said}")
            raise TokenRefusal(**vars(refusal), upstream_error=error)
        return reply


def access_token(site: RemoteServer, reply: Mapping[str, Any]) -> str:
    """One that can go in a header."""
    token = reply.get("access_token")
    if not isinstance(token, str) or not token or not token.isascii() or not token.isprintable():
        raise site.wrong("its token reply has no usable access_token")
    return token


def _parse(site: RemoteServer, url: str, answer: Answer, kind: type) -> Any:
    try:
        value = jsontext.loads(answer.body)
    except InputError:
        value = None
    if not isinstance(value, kind):
        raise site.wrong(f"{url} answered with status {answer.status}, and not with the JSON that was expected")
    return value
