"""Rendering pages, and the headers that protect them."""

import functools
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlencode

from jinja2 import ChoiceLoader, Environment, FileSystemLoader, PrefixLoader, StrictUndefined, TemplateSyntaxError
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from authsrv import clock, files
from authsrv.core.records import events
from authsrv.core.settings import Settings
from authsrv.oauth.authorize.callback import ReturnableRefusal
from authsrv.protocol import secret, text
from authsrv.protocol.errors import InputError, Refusal
from authsrv.web import failures, requests
from authsrv.web.pages import brand

_POLICY = "content-security-policy"
HEADERS = {
    # No form-action: Chrome applies it to the whole chain of redirects, which ends at the client.
    _POLICY: "default-src 'none'; style-src 'self'; img-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
    # no-referrer would make Chrome post `Origin: null`.
    "referrer-policy": "same-origin",
}
_TITLES = {403: "That is not allowed", 404: "Page not found", 429: "Too many requests", 503: "Try again shortly"}


def assets(settings: Settings) -> dict[str, tuple[bytes, str]]:
    """Each static file, with its media type."""
    return _assets(settings.template_dir, settings.brand_logo, settings.brand_accent)


@functools.cache
def _assets(overrides: Path | None, logo: Path | None, accent: str) -> dict[str, tuple[bytes, str]]:
    def read(name: str) -> bytes:
        return files.read(next(path for folder in _folders(overrides) if (path := folder / "static" / name).is_file()))

    return {
        "style.css": (read("style.css") + (brand.accent_css(accent).encode() if accent else b""), "text/css"),
        "passkeys.js": (read("passkeys.js"), "text/javascript"),
        "icon": brand.logo(logo) if logo else (read("icon.svg"), "image/svg+xml"),
    }


def _folders(overrides: Path | None) -> list[Path]:
    return [*([overrides.expanduser()] if overrides else []), files.shipped("templates")]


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
def _templates(overrides: Path | None, logo: Path | None, accent: str) -> Environment:
    # An override can extend the template that it replaces, as authsrv/NAME.
    originals = PrefixLoader({"authsrv": FileSystemLoader(files.shipped("templates"))})
    environment = Environment(
        loader=ChoiceLoader([FileSystemLoader(_folders(overrides), encoding="utf-8-sig"), originals]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(when=_when, with_code=_with_code, count_of=text.count, span=text.span, query=urlencode)
    environment.globals["assets_version"] = secret.digest(repr(_assets(overrides, logo, accent)))[:8]
    return environment


def prepare(settings: Settings) -> None:
    """At the start, so that a mistake in the branding does not wait for a user to find it."""
    environment = _templates(settings.template_dir, settings.brand_logo, settings.brand_accent)
    for folder in _folders(settings.template_dir)[:-1]:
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
    issuer, environment = (
        settings.issuer_url,
        _templates(settings.template_dir, settings.brand_logo, settings.brand_accent),
    )
    known = {"base": issuer.path, "issuer": settings.issuer, "site": settings.brand_name or issuer.authority}
    html = environment.get_template(template).render(passwords=settings.passwords, **known, **values)
    # Only passkeys need a script.
    script = {_POLICY: f"{HEADERS[_POLICY]}; script-src 'self'"} if values.get("passkey") else {}
    return HTMLResponse(html, status, {**HEADERS, **script, **(headers or {})})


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
