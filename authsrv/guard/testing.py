"""Test an MCP server with made-up callers and no running authsrv.

with as_caller("alice"):  # For a client that is connected to the server in memory, with no guard.
    await client.call_tool("whoami")

async with FakeIssuer(app).client("alice", scopes=["notes:read"]) as client:  # Through the guard.
    await client.call_tool("whoami")
"""

from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, Self
from urllib.parse import parse_qs, parse_qsl

import httpx
import msgspec
from joserfc import jwt as jose
from joserfc.jwk import ECKey

from authsrv import clock
from authsrv.guard import Guard, Verifier, config, fake_clients
from authsrv.guard.fake_approvals import FakeApproval, FakeApprovals
from authsrv.guard.fake_callers import as_caller, claims_for
from authsrv.guard.issuer.client import Issuer
from authsrv.guard.issuer.link import IssuerLink
from authsrv.guard.middleware import BackendGuard
from authsrv.protocol import secret, urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import conditions, tool_rules, tools
from authsrv.protocol.mcp.approvals import ApprovalQuestion
from authsrv.protocol.mcp.limits import DAY, DailyAnswer, DailyQuestion
from authsrv.protocol.mcp.tool_rules import Rulebook, ToolRule
from authsrv.protocol.oauth import grant_types, jwt

__all__ = ["FakeIssuer", "as_caller"]


class FakeIssuer:
    """Inside its `with`, every guard in the process asks this in place of authsrv. All their checks still run."""

    def __init__(self, app: Any) -> None:
        """`app` is a Guard, a Verifier, or a Starlette or FastAPI app that has added a Guard as middleware."""
        added_guards = [middleware for middleware in getattr(app, "user_middleware", ()) if middleware.cls is Guard]
        if isinstance(app, BackendGuard | Verifier):
            self.issuer = app.link.options.issuer
            self.resource = app.link.options.resource
            self._base_scopes = app.options.permissions.base_scopes if isinstance(app, BackendGuard) else ()
        elif added_guards:
            self.issuer = urls.parse_issuer(added_guards[0].kwargs["issuer"])
            self.resource = added_guards[0].kwargs["resource"].strip()
            self._base_scopes = tuple(config.scope_list("scopes", added_guards[0].kwargs.get("scopes", ())))
        else:
            raise TypeError("FakeIssuer needs a Guard, a Verifier, or an app that was given add_middleware(Guard, ...)")
        self._app = app
        self._depth = 0
        self.key = ECKey.generate_key("P-256", {"kid": secret.new_id()})
        self._revoked: list[str] = []
        self._credentials: dict[tuple[str, str], str] = {}
        self._rulebook = Rulebook()
        self._classes: dict[str, tools.ToolClass] = {}
        self._daily_counts: Counter[tuple[str, str]] = Counter()
        self._approvals = FakeApprovals(self.issuer)

    def __enter__(self) -> Self:
        if self._depth == 0:
            self._install(httpx.MockTransport(self._respond))
        self._depth += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            fake_clients.stop_background_jobs()
            self._install(None)

    def _install(self, transport: httpx.AsyncBaseTransport | None) -> None:
        Issuer.stand_in = transport
        for link in IssuerLink.instances:
            link.reset()

    def token(
        self, username: str = "alice", *, scopes: Sequence[str] = (), groups: Sequence[str] = (), **claims: Any
    ) -> str:
        """The subject is the user name, unless `sub=` is given. Any other claim can be set likewise.

        `organization=` also sets the claim `org_id`.
        """
        made_up = claims_for(self.issuer, self.resource, username, scopes, groups, claims)
        header = {"typ": jwt.ACCESS_TOKEN_TYPE, "alg": "ES256", "kid": self.key.kid}
        return jose.encode(header, made_up, self.key)

    def headers(self, username: str = "alice", **options: Any) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token(username, **options)}"}

    @asynccontextmanager
    async def client(self, username: str | None = "alice", **options: Any) -> AsyncIterator[Any]:
        """The official SDK's client, connected through the guard. `options` are as for `token`.

        As a real client would, it also has the scopes that the guard needs for every request.
        With None for the user, it has no token. With `mcp` 1.x, it is a ClientSession.
        """
        if isinstance(self._app, Verifier):
            raise TypeError("client() needs the app, and a Verifier does not have it; use as_caller")
        options["scopes"] = [*self._base_scopes, *config.scope_list("scopes", options.get("scopes", ()))]
        with self:
            headers = {} if username is None else self.headers(username, **options)
            async with fake_clients.connect(self._app, urls.parse(self.resource).path, headers) as connected:
                yield connected

    def revoke(self, token: str) -> None:
        """Takes effect at the next request."""
        self._revoked.append(jwt.parse(token).unverified_claims["jti"])
        _poll_at_next_request()

    def add_tool_rule(
        self,
        pattern: str,
        verdict: str | None = None,
        *,
        groups: config.Names = (),
        except_groups: config.Names = (),
        users: config.Names = (),
        clients: config.Names = (),
        per_minute: int | None = None,
        per_day: int | None = None,
        when: str | Sequence[str] = (),
        unless: str | Sequence[str] = (),
    ) -> None:
        """Like `authsrv tool rule add`. The guard needs a secret=, which may be any that starts with authsrv_rs_.

        A condition is in doubt until the tools have been listed once, as it is judged by the tool's schema.
        """
        if verdict is None and per_minute is None and per_day is None:
            raise InputError("a tool rule needs a verdict, per_minute or per_day")
        rule = ToolRule(
            id=secret.new_id(),
            pattern=tool_rules.parse_pattern(pattern),
            verdict=verdict and config.choice("verdict", verdict, tool_rules.VERDICTS),
            groups=tuple(name.lower() for name in config.strings("groups", groups)),
            except_groups=tuple(name.lower() for name in config.strings("except_groups", except_groups)),
            users=tuple(config.strings("users", users)),
            clients=tuple(config.strings("clients", clients)),
            per_minute=per_minute,
            per_day=per_day,
            when=conditions.parse_all([when] if isinstance(when, str) else when),
            unless=conditions.parse_all([unless] if isinstance(unless, str) else unless),
        )
        self._change_rulebook(rules=(*self._rulebook.rules, rule))

    def set_tool_default(self, verdict: str) -> None:
        """Like `authsrv tool default`."""
        self._change_rulebook(default=config.choice("verdict", verdict, tool_rules.VERDICTS))

    def set_tool_class(self, name: str, tool_class: tools.ToolClass) -> None:
        """Otherwise a tool has the class of its hints once it has been listed, and until then is destructive."""
        config.choice("tool_class", tool_class, tools.CLASSES)
        self._classes[name] = tool_class
        self._change_rulebook()

    def clear_tool_rules(self) -> None:
        """Remove every rule, and make the default `allow` again."""
        self._change_rulebook(rules=(), default="allow")

    @property
    def waiting(self) -> list[FakeApproval]:
        """The calls that wait for an approval, oldest first. Each has a `username`, `tool`, `arguments` and `url`."""
        return self._approvals.waiting

    def approve(self, link: str | None = None) -> None:
        """Let the waiting call run once. If several wait, give the link of one, or any text that has that link."""
        self._approvals.decide(link, "allowed")

    def deny(self, link: str | None = None) -> None:
        """Like `approve`. The call is then refused whenever it is repeated."""
        self._approvals.decide(link, "denied")

    def _change_rulebook(self, **changes: Any) -> None:
        self._rulebook = msgspec.structs.replace(self._rulebook, version=secret.new_id(), **changes)
        _poll_at_next_request()

    def _learn(self, report: tools.ToolReport) -> None:
        known = dict(self._rulebook.tools)
        for sighting in report.sightings:
            known[sighting.name] = tools.after_sighting(known.get(sighting.name), sighting, reviews_changes=False)
        if report.sightings:
            self._change_rulebook(tools=known, awaits_first_list=False)

    def _rulebook_with_classes(self) -> Rulebook:
        known = dict(self._rulebook.tools)
        for name, tool_class in self._classes.items():
            listed = known.get(name) or tools.KnownTool(tool_class, hinted="destructive", digest="")
            known[name] = msgspec.structs.replace(listed, tool_class=tool_class)
        return msgspec.structs.replace(self._rulebook, tools=known)

    def connect(self, username: str, service: str, credential: str) -> None:
        """For `require_connection`. The guard needs a secret=, which may be any that starts with authsrv_rs_."""
        self._credentials[username, service] = credential

    def _connection(self, token: str, service: str) -> dict[str, object]:
        username = jwt.parse(token).unverified_claims["username"]
        if credential := self._credentials.get((username, service)):
            return {"credential": credential}
        link = {"id": service, "url": f"{self.issuer}/connect/{service}", "message": f"Connect {service}."}
        return {**link, "label": service, "is_new": True}

    def _exchange(self, form: dict[str, str]) -> httpx.Response:
        """Every exchange is allowed. The new token is the caller's own, but for the resource and scopes asked for."""
        if form["grant_type"] != grant_types.EXCHANGE:
            refusal = {"error": "invalid_grant", "error_description": "FakeIssuer has no personal access tokens."}
            return httpx.Response(400, json=refusal)
        subject = jwt.parse(form["subject_token"]).unverified_claims
        actor = {"sub": subject["aud"]}
        if "act" in subject:
            actor["act"] = subject["act"]
        changed: jwt.Claims = {"aud": form["resource"], "scope": form.get("scope", ""), "act": actor}
        claims = subject | changed
        del claims["jti"]
        return httpx.Response(200, json={"access_token": self.token(**claims), "token_type": "Bearer"})

    def _count_for_the_day(self, question: DailyQuestion) -> DailyAnswer:
        """Its day never ends."""
        wanted = Counter({(question.subject, rule_id): count for rule_id, count in question.calls.items()})
        for rule in self._rulebook.rules:
            key = (question.subject, rule.id)
            if rule.per_day and key in wanted and self._daily_counts[key] + wanted[key] > rule.per_day:
                return DailyAnswer(rule.id, DAY)
        if not question.only_asks:
            self._daily_counts += wanted
        return DailyAnswer("")

    def _respond(self, request: httpx.Request) -> httpx.Response:
        endpoint = request.url.path.rpartition("/")[2]
        if endpoint == "jwks":
            return httpx.Response(200, json={"keys": [self.key.as_dict(private=False)]})
        if endpoint == "connections":
            form = parse_qs(request.content.decode())
            return httpx.Response(200, json=self._connection(form["token"][0], form["service"][0]))
        if endpoint == "token":
            return self._exchange(dict(parse_qsl(request.content.decode())))
        if endpoint == "introspect":
            [token] = parse_qs(request.content.decode())["token"]
            jti = jwt.parse(token).unverified_claims["jti"]
            return httpx.Response(200, json={"active": jti not in self._revoked})
        if endpoint == "tool-rules":
            return httpx.Response(200, content=msgspec.json.encode(self._rulebook_with_classes()))
        if endpoint == "approvals":
            answer = self._approvals.answer(msgspec.json.decode(request.content, type=ApprovalQuestion))
            return httpx.Response(200, content=msgspec.json.encode(answer))
        if endpoint == "daily-counts":
            counted = self._count_for_the_day(msgspec.json.decode(request.content, type=DailyQuestion))
            return httpx.Response(200, content=msgspec.json.encode(counted))
        if endpoint == "session-claims":  # The guard itself remembers who came first.
            return httpx.Response(200, json={"is_owner": True})
        if endpoint == "tools":
            self._learn(msgspec.json.decode(request.content, type=tools.ToolReport))
        if endpoint != "revocations":  # A report.
            return httpx.Response(200, json={})
        revoked = [{"id": jti, "expires_at": clock.now() + 86400} for jti in self._revoked]
        about_tools = {"tools_version": self._rulebook.version, "has_tool_rules": self._rulebook.has_rules}
        return httpx.Response(
            200, json={"revoked": revoked, "cursor": "", "more": False, "is_open_to_all": True} | about_tools
        )


def _poll_at_next_request() -> None:
    for link in IssuerLink.instances:
        link.tokens.revocations.mark_outdated()
