"""One upstream's options, validated once and then frozen. docs/proxy.md explains each."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from authsrv.guard import config
from authsrv.guard.options import KEYWORD_NAMES, Options
from authsrv.protocol import text, urls
from authsrv.protocol.errors import InputError
from authsrv.proxy import credentials, plan, variables
from authsrv.proxy.backends.network import AddressRule
from authsrv.proxy.backends.stdio import command
from authsrv.proxy.backends.stdio.command import Command
from authsrv.proxy.credentials import CredentialOptions

DEFAULT_TIMEOUT = 120

# Secrets come from the environment, so that the file can be committed. No path of an upstream is public.
_GUARD_OPTIONS = KEYWORD_NAMES - {"secret", "seal_key", "public", "other_paths"}
_OWN_OPTIONS = {"name", "description", "url", "timeout", "secret_env", "identity_headers", "groups", "everyone"}
_OPTIONS = _GUARD_OPTIONS | _OWN_OPTIONS | credentials.OPTIONS | command.OPTIONS


@dataclass(frozen=True)
class BuiltIn:
    """What a proxy that runs inside authsrv is given by it."""

    secret_for: Callable[[str], str]
    """Gives the secret of a resource."""
    secret_paths: Sequence[Path]
    """The data folder, and the files of the secret key and the database's URL."""


@dataclass(frozen=True, repr=False)
class ProxyContext:
    """What holds for all upstreams of one proxy."""

    settings: plan.ProxySettings
    spare_seal_key: str
    """Seals ids if neither a seal key nor a lasting secret of the resource is given."""
    built_in: BuiltIn | None


@dataclass(frozen=True, repr=False)
class HttpServer:
    """An upstream that has a URL."""

    url: str
    credentials: CredentialOptions
    sends_identity: bool | None
    """If None, any upstream is told who calls but one that is an MCP service."""
    address_rule: AddressRule = "any"
    shown_url: str = ""
    """In place of `url`, if variables have been filled into that."""

    def __str__(self) -> str:
        """Without the query, which may hold a key."""
        return (self.shown_url or self.url).partition("?")[0]


@dataclass(frozen=True)
class StoredUpstream:
    """An upstream from authsrv's database. It can only be a URL, and it names no variable of the environment."""

    issuer: str
    resource: str
    server: HttpServer = field(repr=False)
    timeout: str


Entry = Mapping[str, Any] | StoredUpstream
"""What an upstream is built from. A mapping is from flags or from a file, and is not yet validated."""


@dataclass(frozen=True, kw_only=True)
class UpstreamOptions:
    name: str
    description: str
    groups: Sequence[str]
    everyone: bool
    guard: Options
    timeout: int
    server: HttpServer | Command

    @classmethod
    def _of_stored(cls, stored: StoredUpstream, proxy: ProxyContext) -> Self:
        guard = Options.parse(**_guard_keywords({"issuer": stored.issuer, "resource": stored.resource}, proxy))
        timeout = _parse_timeout(stored.timeout or DEFAULT_TIMEOUT)
        return cls(
            name="", description="", groups=(), everyone=False, guard=guard, timeout=timeout, server=stored.server
        )

    @classmethod
    def parse(cls, given: Entry, proxy: ProxyContext) -> Self:
        """Raises InputError for a mistake."""
        if isinstance(given, StoredUpstream):
            return cls._of_stored(given, proxy)
        _refuse_unknown(given)
        groups, everyone = _parse_who(given, proxy)
        guard = Options.parse(**_guard_keywords(given, proxy))
        server = _parse_command(given, proxy, guard) if "command" in given else _parse_http_server(given, guard)
        if guard.permissions.public_tools:
            _check_public_tools(guard, server, proxy, is_for_groups=bool(groups))
        return cls(
            name=text.clean(str(given.get("name", ""))),
            description=text.clean(str(given.get("description", "")), 300),
            groups=groups,
            everyone=everyone,
            guard=guard,
            timeout=_parse_timeout(given.get("timeout", DEFAULT_TIMEOUT)),
            server=server,
        )


def _parse_http_server(given: Mapping[str, Any], guard: Options) -> HttpServer:
    url = _parse_url(given.get("url"))
    if for_commands := sorted(command.CONFINEMENT_OPTIONS.intersection(given)):
        raise InputError(f"{for_commands[0]} is for a command. authsrv does not confine a server at a URL")
    identity_headers = given.get("identity_headers")
    return HttpServer(
        url=url,
        shown_url=str(given["url"]).strip() if "${" in str(given["url"]) else "",
        credentials=CredentialOptions.parse(given, has_secret=bool(guard.tokens.secret)),
        sends_identity=None if identity_headers is None else config.flag("identity_headers", identity_headers),
    )


def _check_public_tools(
    guard: Options, server: HttpServer | Command, proxy: ProxyContext, *, is_for_groups: bool
) -> None:
    if is_for_groups:
        raise InputError("a server that is only for some groups has no public tools; remove one of the two")
    if proxy.settings.workers > 1 and not guard.tokens.secret:
        raise InputError("with several workers, public tools need the resource's secret, by which they share sessions")
    if isinstance(server, Command):
        if not server.is_shared:
            raise InputError(
                "public tools need a command that is shared (--shared, or shared = true), since a caller who has not "
                "signed in has no process of their own. All users then share its files and its memory"
            )
        return
    with_connection = guard.permissions.public_tools.intersection(server.credentials.by_tool)
    if with_connection or server.credentials.for_every_request:
        name = min(with_connection or guard.permissions.public_tools)
        raise InputError(f"{name} cannot be public, since it needs each user's own connection")


def _refuse_unknown(given: Mapping[str, Any]) -> None:
    for name in given:
        if name in plan.IN_FILE:
            raise InputError(f"{name} is for the whole proxy, so it must stand above the first [[upstream]]")
        if name not in _OPTIONS:
            raise InputError(f"{name} is not an option.{text.did_you_mean(name, _OPTIONS | plan.IN_FILE)}")


def _parse_who(given: Mapping[str, Any], proxy: ProxyContext) -> tuple[list[str], bool]:
    groups = config.strings("groups", given.get("groups", ()))
    everyone = config.flag("everyone", given.get("everyone", False))
    if (groups or everyone) and not proxy.built_in:
        raise InputError("groups and everyone are for `authsrv serve --proxy`; here, use `authsrv resource set`")
    if groups and everyone:
        raise InputError("give groups or everyone, but not both")
    if "groups" in given and not (groups and all(name.strip(" ,") for name in groups)):
        raise InputError("groups needs the name of a group; for every user, write everyone = true")
    return groups, everyone


def _parse_timeout(given: object) -> int:
    seconds = text.parse_duration(str(given))
    if seconds == 0:
        raise InputError("timeout must be a second or more; for slow tools, give a long one such as 1h")
    return seconds


def _parse_command(given: Mapping[str, Any], proxy: ProxyContext, guard: Options) -> Command:
    if "url" in given:
        raise InputError("give a url or a command, but not both")
    if for_urls := sorted(credentials.OPTIONS.intersection(given)):
        raise InputError(f"{for_urls[0]} is for a url. A command takes ${{NAME}} or {{connection:NAME}} in its env")
    if proxy.settings.workers > 1:
        raise InputError("a command needs workers = 1, since each worker would start its own process for a user")
    data_dir = proxy.settings.data_dir
    parsed = Command.parse(given, data_dir, guard.tokens.resource_path)
    if parsed.services and not guard.tokens.secret:
        raise InputError(credentials.NEEDS_SECRET)
    if proxy.built_in:
        parsed.refuse_exposing(proxy.built_in.secret_paths)
    elif data_dir.expanduser().exists() or parsed.keeps_files:  # A proxy on its own may have no data at all.
        parsed.refuse_exposing([data_dir])
    return parsed


def _parse_url(given: object) -> str:
    if given is None:
        raise InputError("url is missing; give the MCP server's URL, or else a command")
    url = config.url("url", variables.fill_all("url", given) if isinstance(given, str) else given)
    try:
        urls.parse(url)
    except InputError as error:
        problem = str(error).replace("https://", "http:// or https://")  # An upstream may use either.
        raise InputError(f"the upstream's URL cannot be used: {problem}") from None
    return url


def _guard_keywords(given: Mapping[str, Any], proxy: ProxyContext) -> dict[str, Any]:
    keywords = {name: value for name, value in given.items() if name in _GUARD_OPTIONS}
    keywords["issuer"] = config.url("issuer", given.get("issuer"))
    keywords["resource"] = config.url("resource", given.get("resource"))
    keywords.setdefault("trusted_proxies", proxy.settings.trusted_proxies)
    keywords["seal_key"] = os.environ.get("AUTHSRV_SEAL_KEY") or None
    if "secret_env" in given:
        keywords["secret"] = credentials.from_environment("secret_env", given["secret_env"])
    elif keywords["seal_key"] is None:
        keywords["seal_key"] = proxy.spare_seal_key
    if proxy.built_in:
        urls.parse_server(keywords["resource"], "a resource")
        keywords["secret"] = proxy.built_in.secret_for(keywords["resource"])
    return keywords
