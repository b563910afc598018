"""The guard's options, validated once and then frozen. docs/guard.md explains each."""

import dataclasses
import re
import string
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Self
from urllib.parse import quote, unquote

from authsrv.guard import config
from authsrv.guard.config import Names, ScopeMap
from authsrv.guard.http import cors
from authsrv.guard.permissions import Permissions
from authsrv.protocol import urls
from authsrv.protocol.errors import InputError

DEFAULT_MAX_BODY = 16 * 2**20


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
    def parse(
        cls,
        *,
        issuer: str,
        resource: str,
        implies: ScopeMap | None,
        secret: str | None,
        introspect: bool,
        on_outage: str,
        connect_to: str | None,
        ca_file: str | None,
    ) -> Self:
        issuer = urls.parse_issuer(config.url("issuer", issuer))
        resource = config.url("resource", resource)
        urls.parse_server(resource, "a resource")
        resource_url = urls.parse(resource)
        if config.flag("introspect", introspect) and not secret:
            raise InputError("introspect needs secret=, the one that `authsrv resource add` printed")
        implied = {name: tuple(scopes) for name, scopes in config.scope_map("implies", implies).items()}
        return cls(
            issuer=issuer,
            resource=resource,
            implies=MappingProxyType(implied),
            secret=_parse_secret(secret),
            introspect=introspect,
            on_outage=config.choice("on_outage", on_outage, ("continue", "refuse")),
            connect_to=config.connect_to(connect_to or issuer),
            ca_file=str(ca_file) if ca_file else None,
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
    passes_other_paths: bool
    nested_metadata: bool
    max_body: int
    mirror_metadata: bool
    require_dpop: bool
    dpop_nonces: bool

    @classmethod
    def parse(
        cls,
        *,
        issuer: str,
        resource: str,
        scopes: Names = (),
        tools: ScopeMap | None = None,
        prompts: ScopeMap | None = None,
        resources: ScopeMap | None = None,
        methods: ScopeMap | None = None,
        implies: ScopeMap | None = None,
        unlisted: str = "allow",
        filter_lists: bool = False,
        origins: Names | None = None,
        public: Names = (),
        max_body: int = DEFAULT_MAX_BODY,
        secret: str | None = None,
        seal_key: str | bytes | None = None,
        introspect: bool = False,
        on_outage: str = "continue",
        mirror_metadata: bool = False,
        require_dpop: bool = False,
        dpop_nonces: bool = False,
        connect_to: str | None = None,
        ca_file: str | None = None,
        other_paths: str = "guard",
        nested_metadata: bool = False,
    ) -> Self:
        """Takes the same keywords as Guard, with the same defaults. Raises InputError for a mistake."""
        tokens = TokenOptions.parse(
            issuer=issuer,
            resource=resource,
            implies=implies,
            secret=secret,
            introspect=introspect,
            on_outage=on_outage,
            connect_to=connect_to,
            ca_file=ca_file,
        )
        return cls(
            tokens=tokens,
            seal_key=_parse_seal_key(seal_key),
            permissions=Permissions(scopes, tools, prompts, resources, methods, unlisted),
            filter_lists=config.flag("filter_lists", filter_lists),
            origins=cors.parse_origins(origins),
            public_paths=_parse_public_paths(public, tokens.resource_path),
            passes_other_paths=_parse_other_paths(other_paths, tokens.resource_path),
            nested_metadata=config.flag("nested_metadata", nested_metadata),
            max_body=_parse_max_body(max_body),
            mirror_metadata=config.flag("mirror_metadata", mirror_metadata),
            require_dpop=config.flag("require_dpop", require_dpop),
            dpop_nonces=config.flag("dpop_nonces", dpop_nonces),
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
                f"public: {path!r} must be one exact path, such as /health. For many, use other_paths='pass'"
            )
        if resource_path and unquote(path).rstrip("/") == resource_path:
            raise InputError(f"public: {path!r} is the MCP endpoint itself, which would leave it open to all")
    # A path is compared as it was sent, and clients escape spaces and letters outside ASCII.
    return frozenset(quote(path, safe=string.punctuation).encode() for path in paths)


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
