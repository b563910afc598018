"""Rendering pages, and the headers that protect them."""

import functools
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlencode

from jinja2 import ChoiceLoader, Environment, FileSystemLoader, PrefixLoader, StrictUndefined, TemplateSyntaxError
from markupsafe import Markup, escape
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from authsrv import clock, files
from authsrv.protocol import jsontext, secret, text
from authsrv.protocol.errors import InputError, Refusal
from authsrv.server.core.records import differences, events
from authsrv.server.core.settings import Settings
from authsrv.server.manage.records import audit
from authsrv.server.oauth.authorize.callback import ReturnableRefusal
from authsrv.server.web import failures, requests
from authsrv.server.web.admin import navigation
from authsrv.server.web.pages import brand, revealing

_CSP = "content-security-policy"
HEADERS = {
    # There is no form-action directive: Chrome applies it to the whole chain of redirects, which ends at the client.
    _CSP: "default-src 'none'; style-src 'self'; img-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    # Without no-transform, Cloudflare replaces each email address, such as the recipient that an approver must check.
    "cache-control": "no-store, no-transform",
    # no-referrer would make Chrome post `Origin: null`.
    "referrer-policy": "same-origin",
}
INTERRUPTED = "interrupted"
"""The query parameter that makes a page say that a form was dropped for a fresh sign-in."""
_NEXT_STEP = "authsrv.next_step"
_SWITCH_ACCOUNT = "authsrv.switch_account"
_TITLES_BY_STATUS = {
    403: "That is not allowed",
    404: "Page not found",
    429: "Too many requests",
    503: "Try again shortly",
}
_TITLES_BY_REASON = {
    "identity provider refused": "The sign-in was not completed",
    "app declined": "You cannot connect",
    "login expired": "This sign-in has expired",
    "login used": "This sign-in has been used",
    "login in another browser": "This sign-in cannot be finished here",
    "service refused": "Nothing was connected",
    "signed out": "You are signed out",
    "stale form": "This page is out of date",
    "sent twice": "That was already sent",
    "invitation not valid": "This link no longer works",
    "another user's connection link": "This link is for another account",
    "not the approver": "This link is for another account",
    "unknown approval": "This link no longer works",
}


def assets(settings: Settings) -> dict[str, tuple[bytes, str]]:
    """Return the content and media type of each static file, by its name."""
    return _assets(settings.template_dir, settings.brand_logo, settings.brand_accent)


@functools.cache
def _assets(overrides: Path | None, logo: Path | None, accent: str) -> dict[str, tuple[bytes, str]]:
    stylesheet = _read_static(overrides, "style.css")
    if accent:
        stylesheet += brand.accent_css(accent).encode()
    return {
        "style.css": (stylesheet, "text/css"),
        "passkeys.js": (_read_static(overrides, "passkeys.js"), "text/javascript"),
        "copy.js": (_read_static(overrides, "copy.js"), "text/javascript"),
        "icon": brand.logo(logo) if logo else (_read_static(overrides, "icon.svg"), "image/svg+xml"),
    }


def _read_static(overrides: Path | None, name: str) -> bytes:
    candidates = [folder / "static" / name for folder in _template_folders(overrides)]
    return files.read(next(path for path in candidates if path.is_file()))


def _template_folders(overrides: Path | None) -> list[Path]:
    """Return the folders to search, with the operator's before our own."""
    if overrides:
        return [overrides.expanduser(), files.shipped("templates")]
    return [files.shipped("templates")]


def _when(timestamp: float | None) -> Markup:
    """Show a time relative to now, with the exact time on hover."""
    if not timestamp:
        return Markup("never")
    seconds_ago = clock.now() - timestamp
    if abs(seconds_ago) < 45:
        relative = "just now"
    elif seconds_ago > 0:
        relative = f"{text.describe_duration(seconds_ago)} ago"
    else:
        relative = f"in {text.describe_duration(-seconds_ago)}"
    exact = datetime.fromtimestamp(int(timestamp), UTC)
    template = Markup('<time datetime="{}" title="{}">{}</time>')
    return template.format(exact.isoformat(), f"{exact:%Y-%m-%d %H:%M:%S} UTC", relative)


def _exactly(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(int(timestamp), UTC):%Y-%m-%d %H:%M:%S}"


def _breakable(name: str) -> Markup:
    """Escape a name such as `get_user_by_id`, and let a line end between its words."""
    return Markup("<wbr>").join(re.split(r"(?<=[_./:])(?=[^_./:])|(?<=[a-z])(?=[A-Z])", name))


def _with_code(message: str) -> Markup:
    """Escape a message, and turn each part of it in `backticks` into a <code> element."""
    html = Markup()
    for index, part in enumerate(message.split("`")):
        in_backticks = index % 2 == 1
        html += Markup("<code>{}</code>").format(part) if in_backticks else escape(part)
    return html


def _with_links(message: str, base: str) -> Markup:
    """Like `_with_code`, for the console. Where a message names a command, add a link to the page that does the same.

    A command that only lists things is replaced by that link.
    """
    html = Markup()
    closing_link = None
    for part in re.split("(`[^`]*`)", message):
        entry = navigation.for_command(part.strip("`")) if part.startswith("`") else None
        link = entry and Markup('<a href="{}/admin/{}">the {} page</a>').format(base, entry.path, entry.label)
        if link and part.endswith(" list`"):
            html += link
        else:
            html += _with_code(part)
            closing_link = closing_link or link
    return html + Markup(" You can also do that on {}.").format(closing_link) if closing_link else html


@functools.cache
def _templates(overrides: Path | None, logo: Path | None, accent: str) -> Environment:
    # An override can extend the template that it replaces, as authsrv/NAME.
    originals = PrefixLoader({"authsrv": FileSystemLoader(files.shipped("templates"))})
    environment = Environment(
        loader=ChoiceLoader([FileSystemLoader(_template_folders(overrides), encoding="utf-8-sig"), originals]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(
        when=_when,
        exactly=_exactly,
        revealed=revealing.reveal,
        with_code=_with_code,
        breakable=_breakable,
        with_links=_with_links,
        count_of=text.count,
        as_json=lambda value: jsontext.encode_message(value).decode(),
        span=text.describe_duration,
        query=urlencode,
        as_words=differences.describe_value,
    )
    environment.globals.update(console_sections=navigation.SECTIONS, audit_details=audit.readable_details)
    environment.globals["assets_version"] = secret.digest(repr(_assets(overrides, logo, accent)))[:8]
    return environment


def prepare(settings: Settings) -> None:
    """Load the branding and compile the operator's templates, so that a mistake in them stops the server's start."""
    environment = _templates(settings.template_dir, settings.brand_logo, settings.brand_accent)
    if settings.template_dir is None:
        return
    folder = settings.template_dir.expanduser()
    if not folder.is_dir():
        raise InputError(f"template_dir: {folder} is not a folder")
    for path in folder.rglob("[!.]*.html"):
        try:
            environment.get_template(path.relative_to(folder).as_posix())
        except TemplateSyntaxError as error:
            raise InputError(f"{path}, line {error.lineno}: {error.message}") from None
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8; save it as UTF-8") from None


def page(
    request: Request, template: str, status: int = 200, headers: Mapping[str, str] | None = None, /, **values: object
) -> Response:
    settings = requests.instance(request).settings
    environment = _templates(settings.template_dir, settings.brand_logo, settings.brand_accent)
    html = environment.get_template(template).render(
        base=settings.issuer_url.path,
        issuer=settings.issuer,
        site=settings.brand_name or settings.issuer_url.authority,
        passwords=settings.passwords,
        interrupted=INTERRUPTED in request.query_params,
        **values,
    )
    response_headers = dict(HEADERS)
    if "<script src=" in html:  # Only pages with a passkey or a Copy button have one. Users' text is escaped.
        response_headers[_CSP] += "; script-src 'self'"
    response_headers.update(headers or {})
    return HTMLResponse(html, status, response_headers)


def redirect(url: str) -> Response:
    # 303, so that the browser does not post the password on to wherever it goes.
    return Response(status_code=303, headers=HEADERS | {"location": url})


def go_to(request: Request, path: str) -> Response:
    """Redirect to one of our own paths. The URL is built from the issuer, never from the Host header."""
    return redirect(requests.instance(request).settings.issuer + path)


def error_page(request: Request, refusal: Refusal, back: ReturnableRefusal | None = None) -> Response:
    """Report a refusal and show it. `back` is given if the error may be returned to the client's redirect URI."""
    reference = None if refusal.status == 404 else events.report(refusal)
    if back and back.redirect_at_once:
        return redirect(back.url_with(reference))
    if request.scope["path"].endswith(("/authorize", "/consent")):
        title = "The app could not connect"
    else:
        title = _TITLES_BY_REASON.get(refusal.reason) or _TITLES_BY_STATUS.get(refusal.status, "That did not work")
    headers = failures.headers(refusal, reference) if reference else None
    return page(
        request,
        "error.html",
        refusal.status,
        headers,
        title=title,
        refusal=refusal,
        reference=reference,
        back=back,
        next_step=_next_step(request, refusal),
    )


def offer_on_error(request: Request, label: str, path: str) -> None:
    """Choose the link that the error page shows, should the rest of this request fail."""
    request.scope[_NEXT_STEP] = (label, path)


def offer_switching(request: Request, path: str) -> None:
    """Choose where the error page's Switch account leads."""
    request.scope[_SWITCH_ACCOUNT] = path


def offer_nothing_on_error(request: Request) -> None:
    """For someone who has no account on our start page."""
    request.scope[_NEXT_STEP] = ("", "")


def _next_step(request: Request, refusal: Refusal) -> tuple[str, str]:
    """Return the label and path of the link that leads on from an error."""
    if refusal.reason in ("another user's connection link", "not the approver"):
        return "Switch account", request.scope.get(_SWITCH_ACCOUNT, "/logout")
    if refusal.reason == "signed out":
        return "Sign in", "/"
    offered: tuple[str, str] = request.scope.get(_NEXT_STEP, ("Go to the start page", "/"))
    return offered
