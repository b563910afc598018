"""Who is at the browser, and whether a form really came from one of our pages."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import urlencode

from fastapi import Depends
from sqlalchemy.orm import Session
from starlette.requests import Request
from starlette.responses import Response

from authsrv.accounts import sessions
from authsrv.accounts.sign_in_methods import signed_out
from authsrv.clients import rulebook
from authsrv.core.db.models import Authenticator, BrowserSession, User
from authsrv.core.instance import Instance
from authsrv.protocol import secret
from authsrv.protocol.errors import Refusal
from authsrv.protocol.params import Params
from authsrv.web import requests
from authsrv.web.pages import render

BROWSER, SESSION = "authsrv_browser", "authsrv_session"


def _cookie_name(instance: Instance, name: str) -> str:
    # Safari drops __Host- and Secure cookies over http, even on loopback.
    return f"__Host-{name}" if instance.settings.issuer_url.scheme == "https" else name


@dataclass(frozen=True)
class Visitor:
    request: Request
    instance: Instance
    browser: str
    """A random cookie that outlives sessions. Forms and pending requests are bound to it."""
    device: sessions.Device
    session: BrowserSession | None
    halfway: BrowserSession | None = None
    """In place of `session` while a second factor is owed, so that to every other page this is a stranger."""

    @property
    def user(self) -> User | None:
        return self.session.user if self.session else None

    @property
    def any_session(self) -> BrowserSession | None:
        return self.session or self.halfway

    @property
    def signed_in(self) -> User:
        if self.user is None:
            raise signed_out()
        return self.user

    def csrf_token(self, *, signed_in: bool) -> str:
        """Bound to the user too, so that whoever can plant a browser cookie still cannot make the token."""
        session = self.any_session if signed_in else None
        return self.instance.keys.mac("csrf", self.browser, session.user_id if session else "")

    def page(
        self, template: str, status: int = 200, headers: Mapping[str, str] | None = None, /, **values: object
    ) -> Response:
        tokens = {"csrf": self.csrf_token(signed_in=True), "anonymous_csrf": self.csrf_token(signed_in=False)}
        response = render.page(self.request, template, status, headers, user=self.user, **tokens, **values)
        return self.with_cookie(response, BROWSER, self.browser)

    def with_cookie(self, response: Response, name: str, value: str) -> Response:
        """An empty value deletes the cookie."""
        name = _cookie_name(self.instance, name)
        lifetime = sessions.LIFETIME if value else 0
        response.set_cookie(name, value, lifetime, secure=name.startswith("__Host-"), httponly=True, samesite="lax")
        return response

    async def form(self, *, signed_in: bool = True, limit: int = requests.MAX_BODY) -> Params:
        """The only way that a page reads a form, so none goes unchecked."""
        form, headers = await requests.form(self.request, limit), self.request.headers
        ours = self.instance.settings.issuer_url.origin
        if headers.get("origin", ours) != ours or headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise Refusal(
                "access_denied",
                f"This form was sent from another site. Open {self.instance.settings.issuer} and try again.",
                reason="foreign origin",
                remedy="If users reach this server by that address, AUTHSRV_ISSUER must name it.",
                sent=headers.get("origin", ""),
                expected=ours,
                status=403,
            )
        if not secret.same(form.get("csrf") or "", self.csrf_token(signed_in=signed_in)):
            raise Refusal(
                "access_denied",
                "This page is out of date, or your browser blocks cookies. Go back, reload it and try again.",
                reason="stale form",
                remedy="The user must allow cookies for this server, and stay in one browser and account.",
                status=403,
            )
        return form

    def enter(self, cookie: str, then: str) -> Response:
        return self.with_cookie(render.go_to(self.request, then), SESSION, cookie)

    def go_to(self, path: str, then: str) -> Response:
        return render.go_to(self.request, f"{path}?{urlencode({'then': self.seal(then)})}")

    def seal(self, path: str, purpose: str = "return") -> str:
        """Where to go after signing in. Only we can make one, so nobody can supply a destination."""
        return f"{self.instance.keys.mac(purpose, path)}{path}"

    def unseal(self, sealed: str | None, purpose: str = "return", otherwise: str = "/") -> str:
        path = (sealed or "")[43:]
        return path if secret.same(sealed or "", self.seal(path, purpose)) else otherwise


def _find(db: Session, cookie: str) -> tuple[BrowserSession | None, BrowserSession | None]:
    session = sessions.find(db, cookie)
    if session is None or session.sign_in.is_strong:
        return session, None
    owes = db.get(Authenticator, session.user_id) or rulebook.load(db).options.require_second_factor(session.user)
    return (None, session) if owes else (session, None)


@dataclass(eq=False)
class SignInFirstError(Exception):
    visitor: Visitor
    then: str


async def visit(request: Request) -> Visitor:
    instance, source = requests.instance(request), requests.source(request)
    instance.limits.pages.take(source.network)
    browser = request.cookies.get(_cookie_name(instance, BROWSER), "")
    cookie = request.cookies.get(_cookie_name(instance, SESSION))
    return Visitor(
        request,
        instance,
        browser if secret.SHAPE.fullmatch(browser) else secret.new(),
        sessions.Device(source, request.headers.get("user-agent", ""), cookie),
        *(await instance.database.read(_find, cookie) if cookie else (None, None)),
    )


AnyVisitor = Annotated[Visitor, Depends(visit)]
