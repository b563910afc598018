"""The credentials that the proxy sends to an HTTP upstream in headers: one of its own, or each user's."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from authsrv.guard import NoConnectionError, config
from authsrv.guard.call.request import Request
from authsrv.guard.steps.connection import RequiredConnection
from authsrv.protocol import credential_headers, text
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp.message import Message
from authsrv.proxy import variables

OPTIONS = {"credential_env", "credential_header", "headers", "connection", "tool_connections"}
NEEDS_SECRET = "a connection needs the resource's secret: name its variable in secret_env"
_CONNECTION_KEYS = ("service", "header", "prefix", "scopes")
_SET_BY_CLIENTS = ("accept", "content-type")
"""Clients' files often list these among their headers. The proxy passes on each request's own."""


def from_environment(option: str, variable: object) -> str:
    value = os.environ.get(str(variable), "").strip()
    if not value or not credential_headers.is_one_ascii_line(value):
        raise InputError(f"{option}: the environment variable {variable} is empty, or is not one line of ASCII")
    return value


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
        if prefix is not None and not credential_headers.is_one_ascii_line(prefix):
            raise InputError(f"{option}: the prefix must be a word, such as Bearer")
        return cls(
            service=service,
            header=credential_headers.parse_name(option, table.get("header", "authorization")),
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
        fixed_headers = _parse_headers(options.get("headers", {})) | _parse_fixed_credential(options)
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
                headers[required.header] = credential_headers.value_for(
                    required.header, credential.value, required.prefix
                )
        return headers


def mcp_token_of(request: Request) -> str:
    """The user's token, if the upstream is a service that was added with --mcp. Otherwise it is empty."""
    if request.credentials:
        for required, credential in request.credentials.found.items():
            if required.is_backends_own and credential.is_mcp:
                return credential.value
    return ""


def _parse_headers(given: object) -> dict[str, str]:
    if not isinstance(given, Mapping):
        raise InputError('headers must map names to values, as in { x-api-key = "${KEY}" }')
    headers = {}
    for name, template in given.items():
        if name.strip().lower() in _SET_BY_CLIENTS:
            continue
        header = credential_headers.parse_name("headers", name)
        if not isinstance(template, str | int):
            raise InputError(f"headers: {header} needs a string")
        headers[header] = variables.fill_all(f"headers: {header}", str(template)).strip()
        if not credential_headers.is_one_ascii_line(headers[header]):
            raise InputError(f"headers: {header} is not one line of ASCII")
    return headers


def _parse_fixed_credential(options: Mapping[str, Any]) -> dict[str, str]:
    header = credential_headers.parse_name("credential_header", options.get("credential_header", "authorization"))
    if "credential_env" in options:
        credential = from_environment("credential_env", options["credential_env"])
        return {header: credential_headers.value_for(header, credential)}
    if "credential_header" in options:
        raise InputError("credential_header needs credential_env")
    return {}
