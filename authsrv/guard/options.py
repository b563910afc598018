"""The guard's options, validated once and then frozen. docs/guard.md explains each."""

import dataclasses
import inspect
import re
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar
from urllib.parse import quote, unquote

from authsrv.guard import config
from authsrv.guard.config import Names, ScopeMap
from authsrv.guard.http import cors
from authsrv.guard.permissions import Permissions
from authsrv.protocol import addresses, urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp.tool_rules import MAX_PER_MINUTE

DEFAULT_MAX_BODY = 16 * 2**20
DEFAULT_ANONYMOUS_PER_MINUTE = 120

P = ParamSpec("P")
T = TypeVar("T")
First = TypeVar("First")
Second = TypeVar("Second")


@dataclass(frozen=True, kw_only=True, repr=False)
class Keywords:
    """The options as they are given, not yet validated. This is the only list of them and of their defaults."""

    issuer: str
    resource: str
    scopes: Names = ()
    tools: ScopeMap | None = None
    prompts: ScopeMap | None = None
    resources: ScopeMap | None = None
    methods: ScopeMap | None = None
    implies: ScopeMap | None = None
    unlisted: Literal["allow", "deny"] = "allow"
    filter_lists: bool = False
    origins: Names | None = None
    public: Names = ()
    public_tools: Names = ()
    anonymous_per_minute: int = DEFAULT_ANONYMOUS_PER_MINUTE
    trusted_proxies: Names = ()
    max_body: int = DEFAULT_MAX_BODY
    secret: str | None = None
    seal_key: str | bytes | None = None
    introspect: bool = False
    on_outage: Literal["continue", "refuse"] = "continue"
    mirror_metadata: bool = False
    require_dpop: bool = False
    dpop_nonces: bool = False
    connect_to: str | None = None
    ca_file: str | None = None
    other_paths: Literal["guard", "pass"] = "guard"
    nested_metadata: bool = False


KEYWORD_NAMES = frozenset(keyword.name for keyword in dataclasses.fields(Keywords))


def _shows_keywords(method: Any) -> Any:
    """For a method that ends in `**keywords`: let `help` and `inspect` list each keyword in its place."""
    own = list(inspect.signature(method).parameters.values())[:-1]
    method.__signature__ = inspect.Signature([*own, *inspect.signature(Keywords).parameters.values()])
    return method


def takes_keywords_of(
    source: Callable[P, Keywords],
) -> Callable[[Callable[Concatenate[First, Second, ...], T]], Callable[Concatenate[First, Second, P], T]]:
    """For `Guard.__init__`. Like `_shows_keywords`, and editors and type checkers know the keywords too."""
    return _shows_keywords


@dataclass(frozen=True, kw_only=True)
class TokenOptions:
    """How tokens are checked. Cached tokens, keys and connections depend on these, so they never change."""

    issuer: str
    resource: str
    implies: Mapping[str, tuple[str, ...]]
    secret: str | None = field(repr=False)
    introspect: bool
    on_outage: str
    connect_to: str
    """The URL at which authsrv is reached: the issuer's, unless another was given."""
    ca_file: str | None

    # Worked out from `resource`.
    resource_url: urls.Url = field(compare=False)
    resource_path: str = field(compare=False)
    """Decoded as in an ASGI scope, and with no trailing slash."""

    @classmethod
    def from_keywords(cls, given: Keywords) -> Self:
        issuer = urls.parse_issuer(config.url("issuer", given.issuer))
        resource = config.url("resource", given.resource)
        urls.parse_server(resource, "a resource")
        resource_url = urls.parse(resource)
        if config.flag("introspect", given.introspect) and not given.secret:
            raise InputError("introspect needs secret=, the one that `authsrv resource add` printed")
        implied = {name: tuple(scopes) for name, scopes in config.scope_map("implies", given.implies).items()}
        return cls(
            issuer=issuer,
            resource=resource,
            implies=MappingProxyType(implied),
            secret=_parse_secret(given.secret),
            introspect=given.introspect,
            on_outage=config.choice("on_outage", given.on_outage, ("continue", "refuse")),
            connect_to=config.connect_to(given.connect_to or issuer),
            ca_file=str(given.ca_file) if given.ca_file else None,
            resource_url=resource_url,
            resource_path=unquote(resource_url.path).rstrip("/"),
        )


@dataclass(frozen=True, kw_only=True)
class Options:
    """Everything that a Guard was told. Make one with `parse`."""

    # Fixed while the guard runs.
    tokens: TokenOptions
    seal_key: str | bytes | None = field(repr=False)

    # Changed by `Guard.swap_options`. Nothing that outlives a request may depend on these.
    permissions: Permissions
    filter_lists: bool
    origins: frozenset[str] | None
    public_paths: frozenset[bytes]
    anonymous_per_minute: int
    trusted_proxies: tuple[addresses.Network, ...]
    passes_other_paths: bool
    nested_metadata: bool
    max_body: int
    mirror_metadata: bool
    require_dpop: bool
    dpop_nonces: bool

    @classmethod
    @_shows_keywords
    def parse(cls, **keywords: Any) -> Self:
        """Takes the same keywords as Guard, with the same defaults. Raises InputError for a mistake."""
        given = Keywords(**keywords)
        tokens = TokenOptions.from_keywords(given)
        return cls(
            tokens=tokens,
            seal_key=_parse_seal_key(given.seal_key),
            permissions=Permissions(
                given.scopes,
                given.tools,
                given.prompts,
                given.resources,
                given.methods,
                given.unlisted,
                given.public_tools,
            ),
            filter_lists=config.flag("filter_lists", given.filter_lists),
            origins=cors.parse_origins(given.origins),
            public_paths=_parse_public_paths(given.public, tokens.resource_path),
            anonymous_per_minute=_parse_anonymous_per_minute(given.anonymous_per_minute),
            trusted_proxies=_parse_trusted_proxies(given.trusted_proxies),
            passes_other_paths=_parse_other_paths(given.other_paths, tokens.resource_path),
            nested_metadata=config.flag("nested_metadata", given.nested_metadata),
            max_body=_parse_max_body(given.max_body),
            mirror_metadata=config.flag("mirror_metadata", given.mirror_metadata),
            require_dpop=config.flag("require_dpop", given.require_dpop),
            dpop_nonces=config.flag("dpop_nonces", given.dpop_nonces),
        )


def require_swappable(old: Options, new: Options) -> None:
    """Raise InputError if an option that is fixed differs. The message has no values, since some are secret."""
    token_options = [option.name for option in dataclasses.fields(TokenOptions) if option.compare]
    changed = [name for name in token_options if getattr(old.tokens, name) != getattr(new.tokens, name)]
    if old.seal_key != new.seal_key:
        changed.append("seal_key")
    if changed:
        raise InputError(f"{', '.join(changed)} cannot change while the guard runs; restart it with the new options")


def _parse_secret(given: str | None) -> str | None:
    secret = given.strip() if given else None
    if secret and not re.fullmatch(r"authsrv_rs_[\w-]+", secret, re.ASCII):
        raise InputError("secret must be the one that `authsrv resource add` printed, which starts with authsrv_rs_")
    return secret


def _parse_seal_key(given: object) -> str | bytes | None:
    if given is None:
        return None
    if not isinstance(given, str | bytes) or len(given) < 16:
        raise InputError("seal_key needs 16 characters or more; make one with `openssl rand -hex 32`")
    return given


def _parse_public_paths(given: object, resource_path: str) -> frozenset[bytes]:
    paths = config.strings("public", given)
    for path in paths:
        if not path.startswith("/") or re.search(r"[*{}<>?#]", path):
            raise InputError(
                f"public: {path!r} must be one exact path, such as /health. For many, use other_paths='pass'. "
                "For a tool, use public_tools"
            )
        if resource_path and unquote(path).rstrip("/") == resource_path:
            raise InputError(f"public: {path!r} is the MCP endpoint itself, which would leave it open to all")
    # A path is compared as it was sent, and clients escape spaces and letters outside ASCII.
    return frozenset(quote(path, safe=string.punctuation).encode() for path in paths)


def _parse_anonymous_per_minute(given: object) -> int:
    if type(given) is not int or not 0 < given <= MAX_PER_MINUTE:
        raise InputError(f"anonymous_per_minute must be a number of requests, from 1 to {MAX_PER_MINUTE:,}")
    return given


def _parse_trusted_proxies(given: object) -> tuple[addresses.Network, ...]:
    try:
        return addresses.parse_networks(given or ())
    except ValueError as error:
        raise InputError(f"trusted_proxies takes addresses and networks, such as 10.0.0.0/8: {error}") from None


def _parse_other_paths(given: object, resource_path: str) -> bool:
    passes = config.choice("other_paths", given, ("guard", "pass")) == "pass"
    if passes and not resource_path:
        raise InputError(
            "other_paths='pass' needs a resource with a path, such as /mcp: every path is beneath this one"
        )
    return passes


def _parse_max_body(given: object) -> int:
    if type(given) is not int or given < 1:  # Not isinstance, which would accept True.
        raise InputError("max_body must be a number of bytes, such as 16 * 2**20")
    return given
