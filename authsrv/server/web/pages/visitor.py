"""The visitor behind a request for a page: their cookies, their session, and the CSRF checks on their forms."""

from collections.abc import Mapping
from dataclasses import dataclass
from http.cookies import SimpleCookie
from typing import Annotated
from urllib.parse import urlencode

from fastapi import Depends
from sqlalchemy.orm import Session
from starlette.requests import Request
from starlette.responses import Response

from authsrv.protocol import secret
from authsrv.protocol.errors import Refusal
from authsrv.protocol.oauth.params import Params
from authsrv.server.accounts import sessions
from authsrv.server.accounts.sign_in_methods import signed_out
from authsrv.server.clients import rulebook
from authsrv.server.core import redirect_state
from authsrv.server.core.db.models import Authenticator, BrowserSession, User
from authsrv.server.core.instance import Instance
from authsrv.server.web import requests, submissions
from authsrv.server.web.pages import render

BROWSER_COOKIE = "authsrv_browser"
SESSION_COOKIE = "authsrv_session"
CHOOSE_COOKIE = "authsrv_choose"
"""Set while the person at this browser may want another account than the one that their identity provider has open."""
APP_COOKIE = "authsrv_app"
"""The name of the app at whose own login this browser's last session began."""
_MAC_LENGTH = 43  # An HMAC-SHA256 in base64url.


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
    """The session, if the user is fully signed in."""
    partial_session: BrowserSession | None = None
    """The session, if the user must still give a second factor. `session` is then None, so pages see nobody."""

    @property
    def user(self) -> User | None:
        return self.session.user if self.session else None

    @property
    def any_session(self) -> BrowserSession | None:
        return self.session or self.partial_session

    @property
    def signed_in(self) -> User:
        """The signed-in user. Reading this refuses the request if there is none."""
        return self.require_signed_in()

    def require_signed_in(self) -> User:
        if self.user is None:
            raise signed_out()
        return self.user

    def csrf_token(self, *, signed_in: bool) -> str:
        """Return the token that a form must carry. It is bound to the browser cookie.

        With `signed_in` it is bound to the user too, so an attacker who can plant a browser cookie still cannot get it.
        """
        session = self.any_session if signed_in else None
        return self.instance.keys.mac("csrf", self.browser, session.user_id if session else "")

    def page(
        self, template: str, status: int = 200, headers: Mapping[str, str] | None = None, /, **values: object
    ) -> Response:
        """Render a template with the user and the CSRF tokens, and set the browser cookie."""
        # This makes each rendering's forms differ, which tells a form that is sent again from one that is used again.
        page_id = secret.new_id()
        values.setdefault("user", self.user)
        response = render.page(
            self.request,
            template,
            status,
            headers,
            csrf=self.csrf_token(signed_in=True) + page_id,
            anonymous_csrf=self.csrf_token(signed_in=False) + page_id,
            **values,
        )
        return self.with_cookie(response, BROWSER_COOKIE, self.browser)

    def with_cookie(self, response: Response, name: str, value: str) -> Response:
        """Set a cookie on the response. An empty value deletes the cookie."""
        name = _cookie_name(self.instance, name)
        lifetime = sessions.LIFETIME if value else 0
        response.set_cookie(name, value, lifetime, secure=name.startswith("__Host-"), httponly=True, samesite="lax")
        return response

    def cookie(self, name: str) -> str:
        return self.request.cookies.get(_cookie_name(self.instance, name), "")

    async def form(self, *, signed_in: bool = True, limit: int = requests.MAX_BODY, once: bool = True) -> Params:
        """Read a posted form, and refuse it unless its origin and CSRF token show that it came from our page.

        `signed_in` selects which CSRF token to expect. It does not require that anyone is signed in.
        If the same form has been carried out already, raise ResentError with its answer, unless `once` is false.
        """
        form = await requests.form(self.request, limit)
        self._require_our_origin()
        if not once:
            self._require_csrf_token(form, signed_in=signed_in)
            return form
        submission_id = self.instance.keys.mac("form", self.browser, self.request.scope["path"], form.encode())
        # This comes before the CSRF check, since the first try may have replaced the session that the token is for.
        answer = await submissions.earlier_answer(self.instance, submission_id)
        if answer and await self._is_of_no_use(answer, signed_in=signed_in):
            await submissions.forget(self.instance, submission_id)
            answer = None
        if answer is None:
            self._require_csrf_token(form, signed_in=signed_in)
            role = self.any_session.user.role if self.any_session else ""
            context = {"session": self.device.session_cookie or "", "role": role}
            answer = await submissions.begin(self.request, submission_id, context)
        if answer is None:
            return form
        if not await self._may_see(answer):
            raise submissions.already_done()
        raise submissions.ResentError(answer.response())

    async def _is_of_no_use(self, answer: submissions.StoredResponse, *, signed_in: bool) -> bool:
        """Return True if the user is starting over from a page that their browser has kept."""
        location = dict(answer.headers).get("location", "")
        leads_to_another_site = location and not location.startswith(f"{self.instance.settings.issuer}/")
        if leads_to_another_site and await self.instance.database.read(redirect_state.is_spent, location):
            return True
        # A form that needs no session has its own proof in it, such as a password, which is checked anew.
        return not signed_in and not await self._may_see(answer)

    async def _may_see(self, answer: submissions.StoredResponse) -> bool:
        """An answer is for the session that sent the form, or that the form began, while that lives with its role."""
        cookie_before = answer.context["session"]
        cookie_after = self._session_cookie_set_by(answer, otherwise=cookie_before)
        sent = self.device.session_cookie or ""
        if not secret.same(sent, cookie_before) and not secret.same(sent, cookie_after):
            return False
        if not cookie_after:
            return True  # The form left nobody signed in, so its answer is nobody's secret.
        session = await self.instance.database.read(sessions.find, cookie_after)
        if session is None:
            return cookie_after == cookie_before and not answer.context["role"]  # The cookie was dead all along.
        began_session = cookie_after != cookie_before
        return began_session or session.user.role == answer.context["role"]

    def _session_cookie_set_by(self, answer: submissions.StoredResponse, otherwise: str) -> str:
        cookies = SimpleCookie()
        for name, value in answer.headers:
            if name == "set-cookie":
                cookies.load(value)
        cookie = cookies.get(_cookie_name(self.instance, SESSION_COOKIE))
        return otherwise if cookie is None else cookie.value

    def _require_our_origin(self) -> None:
        headers = self.request.headers
        our_origin = self.instance.settings.issuer_url.origin
        is_from_another_site = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if headers.get("origin", our_origin) != our_origin or is_from_another_site:
            raise Refusal(
                "access_denied",
                f"This form was sent from another site. Open {self.instance.settings.issuer} and try again.",
                reason="foreign origin",
                remedy="If users reach this server by that address, AUTHSRV_ISSUER must name it.",
                sent=headers.get("origin", ""),
                expected=our_origin,
                status=403,
            )

    def _require_csrf_token(self, form: Params, *, signed_in: bool) -> None:
        token = (form.get("csrf") or "")[:_MAC_LENGTH]
        if not secret.same(token, self.csrf_token(signed_in=signed_in)):
            raise Refusal(
                "access_denied",
                "This page is out of date, or your browser blocks cookies, so nothing was done. "
                "Go back, reload it and try again.",
                reason="stale form",
                remedy="The user must allow cookies for this server, and stay in one browser and account.",
                status=403,
            )

    def redirect_with_session(self, cookie: str, then: str, *, app: str = "") -> Response:
        """Set the session cookie, or delete it if `cookie` is empty, and redirect to the path `then`.

        `app` is the name of the app at which the user has signed in, if it has its own login.
        """
        response = self.with_cookie(render.go_to(self.request, then), SESSION_COOKIE, cookie)
        if not cookie:
            return self.choosing_account_next(response)
        if app != self.cookie(APP_COOKIE):
            self.with_cookie(response, APP_COOKIE, app)
        return self.with_cookie(response, CHOOSE_COOKIE, "") if self.chooses_account else response

    @property
    def chooses_account(self) -> bool:
        return bool(self.cookie(CHOOSE_COOKIE))

    def choosing_account_next(self, response: Response) -> Response:
        """Have the next sign-in at an identity provider ask which account to use."""
        return self.with_cookie(response, CHOOSE_COOKIE, "yes")

    def offer_to_switch_account(self, then: str) -> None:
        """Should this request be refused for being another account's, lead back to the path `then` with that one."""
        render.offer_switching(self.request, f"/logout?{urlencode({'then': self.seal(then)})}")

    def go_to_second_factor(self, then: str) -> Response:
        query = urlencode({"then": self.seal(then)})
        return render.go_to(self.request, f"/second-factor?{query}")

    def seal(self, value: str, purpose: str = "return") -> str:
        """Prefix the value with a MAC, so that it can pass through the browser unaltered. It is not encrypted.

        The default purpose is for the path to go to after signing in, which an attacker must not be able to choose.
        """
        return self.instance.keys.mac(purpose, value) + value

    def unseal(self, sealed: str | None, purpose: str = "return", otherwise: str = "/") -> str:
        """Return the value that `seal` was given for this purpose, or `otherwise` if the MAC is missing or wrong."""
        sealed = sealed or ""
        value = sealed[_MAC_LENGTH:]
        if secret.same(sealed, self.seal(value, purpose)):
            return value
        return otherwise


def _find_session(db: Session, cookie: str) -> tuple[BrowserSession | None, bool]:
    """Return the cookie's session, and whether its user must still give a second factor."""
    session = sessions.find(db, cookie)
    if session is None or session.sign_in.is_strong or session.user.app:  # An app's users can have no factor here.
        return session, False
    if db.get(Authenticator, session.user_id):
        return session, True
    return session, rulebook.load(db).options.requires_second_factor(session.user)


@dataclass(eq=False)
class SignInFirstError(Exception):
    """The visitor must sign in, and then return to the path `then`."""

    visitor: Visitor
    then: str


async def visit(request: Request) -> Visitor:
    """Apply the rate limit for pages, and identify the visitor by their cookies."""
    instance = requests.instance(request)
    source = requests.source(request)
    instance.limits.pages.take(source.network)

    browser = request.cookies.get(_cookie_name(instance, BROWSER_COOKIE), "")
    if not secret.SHAPE.fullmatch(browser):
        browser = secret.new()
    cookie = request.cookies.get(_cookie_name(instance, SESSION_COOKIE))
    device = sessions.Device(source, request.headers.get("user-agent", ""), cookie)
    if not cookie:
        return Visitor(request, instance, browser, device, session=None)

    session, needs_second_factor = await instance.database.read(_find_session, cookie)
    if needs_second_factor:
        return Visitor(request, instance, browser, device, session=None, partial_session=session)
    return Visitor(request, instance, browser, device, session=session)


AnyVisitor = Annotated[Visitor, Depends(visit)]
