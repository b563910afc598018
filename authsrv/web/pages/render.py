"""Rendering pages, and the headers that protect them."""

import functools
from collections.abc import Mapping
from datetime import UTC, datetime
from urllib.parse import urlencode

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from authsrv import clock, files
from authsrv.core import events
from authsrv.oauth.callback import ReturnableRefusal
from authsrv.protocol import secret, text
from authsrv.protocol.errors import Refusal
from authsrv.web import failures, requests

HEADERS = {
    # No form-action: Chrome applies it to the whole chain of redirects, which ends at the client.
    "content-security-policy": "default-src 'none'; style-src 'self'; img-src 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
    # no-referrer would make Chrome post `Origin: null`.
    "referrer-policy": "same-origin",
}
_TITLES = {403: "That is not allowed", 404: "Page not found", 429: "Too many requests", 503: "Try again shortly"}


@functools.cache
def static(name: str) -> bytes:
    return (files.shipped("templates") / "static" / name).read_bytes()


def _when(moment: float | None) -> Markup:
    if not moment:
        return Markup("never")
    ago = clock.now() - moment
    words = "just now" if abs(ago) < 45 else f"{text.span(ago)} ago" if ago > 0 else f"in {text.span(-ago)}"
    exact = datetime.fromtimestamp(int(moment), UTC)
    template = Markup('<time datetime="{}" title="{}">{}</time>')
    return template.format(exact.isoformat(), f"{exact:%Y-%m-%d %H:%M:%S} UTC", words)


def _with_code(words: str) -> Markup:
    """Messages are written for terminals too, with `commands` in backticks."""
    parts = enumerate(words.split("`"))
    return Markup().join(Markup("<code>{}</code>").format(part) if number % 2 else part for number, part in parts)


@functools.cache
def _templates() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(files.shipped("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(when=_when, with_code=_with_code, count_of=text.count, query=urlencode)
    environment.globals["style_version"] = secret.digest(static("style.css").decode())[:8]
    return environment


def page(
    request: Request, template: str, status: int = 200, headers: Mapping[str, str] | None = None, /, **values: object
) -> Response:
    issuer = requests.instance(request).settings.issuer_url
    html = _templates().get_template(template).render(base=issuer.path, site=issuer.authority, **values)
    return HTMLResponse(html, status, {**HEADERS, **(headers or {})})


def redirect(url: str) -> Response:
    # 303, so that the browser does not post the password on to wherever it goes.
    return Response(status_code=303, headers=HEADERS | {"location": url})


def go_to(request: Request, path: str) -> Response:
    return redirect(requests.instance(request).settings.issuer + path)


def error_page(request: Request, refusal: Refusal, back: ReturnableRefusal | None = None) -> Response:
    reference = None if refusal.status == 404 else events.report(refusal)
    if back and back.automatic:
        return redirect(back.url)
    connecting = request.scope["path"].endswith(("/authorize", "/consent"))
    title = "The app could not connect" if connecting else _TITLES.get(refusal.status, "That did not work")
    headers = failures.headers(refusal, reference) if reference else None
    return page(
        request, "error.html", refusal.status, headers, title=title, refusal=refusal, reference=reference, back=back
    )
