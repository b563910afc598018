"""The credentials that the proxy sends to an HTTP upstream in headers: one of its own, or each user's."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from authsrv.guard import NoConnectionError, config
from authsrv.guard.call.request import Request
from authsrv.guard.steps.connection import RequiredConnection
from authsrv.protocol import text
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp.message import Message

OPTIONS = {"credential_env", "credential_header", "connection", "tool_connections"}
NEEDS_SECRET = "a connection needs the resource's secret: name its variable in secret_env"
_CONNECTION_KEYS = ("service", "header", "prefix", "scopes")
_RESERVED_HEADER = re.compile("x-authsrv-.*|mcp-.*|content-.*|accept.*|host|connection|transfer-encoding|last-event-id")


def from_environment(option: str, variable: object) -> str:
    value = os.environ.get(str(variable), "").strip()
    if not value or not _is_one_ascii_line(value):
        raise InputError(f"{option}: the environment variable {variable} is empty, or is not one line of ASCII")
    return value


def _is_one_ascii_line(value: object) -> bool:
    return isinstance(value, str) and value.isascii() and value.isprintable()


def _parse_header_name(option: str, given: object) -> str:
    header = str(given).strip().lower()
    if not re.fullmatch(r"[a-z0-9-]+", header) or _RESERVED_HEADER.fullmatch(header):
        raise InputError(f"{option}: {header!r} is not the name of a header that can carry a credential")
    return header


def _header_value(header: str, credential: str, prefix: str | None = None) -> str:
    """Without a prefix, a credential in Authorization gets "Bearer", unless it starts with a scheme of its own."""
    if prefix is None:
        prefix = "Bearer" if header == "authorization" and " " not in credential else ""
    return f"{prefix} {credential}".strip()


@dataclass(frozen=True, kw_only=True)
class HeaderConnection(RequiredConnection):
    """A connection, and the header in which the upstream is sent its credential."""

    header: str
    prefix: str | None

    @classmethod
    def parse(cls, option: str, given: object, *, is_backends_own: bool) -> Self:
        """`given` is a table, or just the service's name."""
        if isinstance(given, Mapping):
            table = {str(key).strip().lower(): value for key, value in given.items()}
        else:
            table = {"service": given}
        unknown = [key for key in table if key not in _CONNECTION_KEYS]
        if unknown:
            raise InputError(f"{option}: {unknown[0]} is not a key.{text.did_you_mean(unknown[0], _CONNECTION_KEYS)}")
        service = table.get("service")
        if not isinstance(service, str) or not service.strip():
            raise InputError(f'{option} must name a service, as in {{ service = "github", header = "authorization" }}')
        prefix = table.get("prefix")
        if prefix is not None and not _is_one_ascii_line(prefix):
            raise InputError(f"{option}: the prefix must be a word, such as Bearer")
        return cls(
            service=service,
            header=_parse_header_name(option, table.get("header", "authorization")),
            prefix=None if prefix is None else prefix.strip(),
            scopes=tuple(config.strings(f"{option}: scopes", table.get("scopes", ()))),
            is_backends_own=is_backends_own,
        )


@dataclass(frozen=True, repr=False)
class CredentialOptions:
    """One upstream's options about credentials."""

    fixed_headers: Mapping[str, str]
    for_every_request: tuple[HeaderConnection, ...]
    by_tool: Mapping[str, HeaderConnection]

    @classmethod
    def parse(cls, options: Mapping[str, Any], *, has_secret: bool) -> Self:
        fixed_headers = _parse_fixed_credential(options)
        tables = options.get("tool_connections", {})
        if not isinstance(tables, Mapping):
            raise InputError('tool_connections must map tools to services, as in { search = "jira" }')
        for_every_request = []
        if "connection" in options:
            for_every_request.append(HeaderConnection.parse("connection", options["connection"], is_backends_own=True))
        by_tool = {
            tool.strip(): HeaderConnection.parse(f"tool_connections.{tool}", given, is_backends_own=False)
            for tool, given in tables.items()
        }
        if (for_every_request or by_tool) and not has_secret:
            raise InputError(NEEDS_SECRET)
        return cls(fixed_headers, tuple(for_every_request), by_tool)

    def connections_for(self, request: Request) -> Sequence[HeaderConnection]:
        if not self.by_tool or not request.messages:
            return self.for_every_request
        first, *others = map(self._connections_for_message, request.messages)
        # Headers are the whole batch's, so each tool would see the other's credential.
        if any(required != first for required in others):
            raise NoConnectionError("These calls need different connections, and so cannot share a batch.")
        return first

    def _connections_for_message(self, message: Message) -> Sequence[HeaderConnection]:
        tool = message.params["name"] if message.method == "tools/call" else ""
        if tool in self.by_tool:
            return (*self.for_every_request, self.by_tool[tool])
        return self.for_every_request

    def headers_for(self, request: Request) -> Mapping[str, str]:
        if request.credentials is None:
            return self.fixed_headers
        headers = dict(self.fixed_headers)
        for required, credential in request.credentials.found.items():
            if isinstance(required, HeaderConnection):
                headers[required.header] = _header_value(required.header, credential.value, required.prefix)
        return headers


def mcp_token_of(request: Request) -> str:
    """The user's token, if the upstream is a service that was added with --mcp. Otherwise it is empty."""
    if request.credentials:
        for required, credential in request.credentials.found.items():
            if required.is_backends_own and credential.is_mcp:
                return credential.value
    return ""


def _parse_fixed_credential(options: Mapping[str, Any]) -> dict[str, str]:
    header = _parse_header_name("credential_header", options.get("credential_header", "authorization"))
    if "credential_env" in options:
        credential = from_environment("credential_env", options["credential_env"])
        return {header: _header_value(header, credential)}
    if "credential_header" in options:
        raise InputError("credential_header needs credential_env")
    return {}
