"""The credentials that the proxy sends to its upstream: one of its own, or each user's."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response
from starlette.types import Scope

from authsrv.guard import NoConnectionError, config, connections
from authsrv.guard.call import elicitation
from authsrv.guard.context import Caller, account_url
from authsrv.guard.http.responses import rpc_error_response
from authsrv.protocol import text
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp.jsonrpc import Message

OPTIONS = {"credential_env", "credential_header", "connection", "tool_connections"}
NEEDS_SECRET = "a connection needs the resource's secret: name its variable in secret_env"
_CONNECTION_KEYS = ("service", "header", "prefix", "scopes")
_RESERVED_HEADER = re.compile("x-authsrv-.*|mcp-.*|content-.*|accept.*|host|connection|transfer-encoding|last-event-id")
# None of these can be answered with an elicitation, and a client must get through them to make a call that can.
_SET_UP_METHOD = re.compile(
    "initialize|server/discover|ping|logging/setLevel|notifications/.*|(tools|prompts|resources|resources/templates)/list"
)
# A client sends these by itself, and shows a person no error in reply. A 401 makes it sign in again.
_OPENING_METHOD = re.compile("initialize|server/discover|tools/list")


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


@dataclass(frozen=True)
class RequiredConnection:
    """A service whose credential the upstream needs, and the header to send it in."""

    service: str
    header: str
    prefix: str | None
    scopes: list[str]

    @classmethod
    def parse(cls, option: str, given: object) -> "RequiredConnection":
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
            scopes=config.strings(f"{option}: scopes", table.get("scopes", ())),
        )


@dataclass(repr=False)
class RequestCredentials:
    headers: dict[str, str]
    advice_if_refused: str = ""
    """What the user can do if the upstream answers 401. Empty if only the operator can do anything."""
    mcp_token: str = ""
    """The user's token, if the upstream is a service that was added with --mcp."""


class Credentials:
    """One upstream's credential options."""

    def __init__(self, options: Mapping[str, Any], *, has_secret: bool) -> None:
        self._fixed_headers = _parse_fixed_credential(options)
        by_tool = options.get("tool_connections", {})
        if not isinstance(by_tool, Mapping):
            raise InputError('tool_connections must map tools to services, as in { search = "jira" }')
        self._for_every_request: list[RequiredConnection] = []
        if "connection" in options:
            self._for_every_request.append(RequiredConnection.parse("connection", options["connection"]))
        self._by_tool = {
            tool.strip(): RequiredConnection.parse(f"tool_connections.{tool}", given) for tool, given in by_tool.items()
        }
        if (self._for_every_request or self._by_tool) and not has_secret:
            raise InputError(NEEDS_SECRET)

    async def for_request(
        self, caller: Caller, state: elicitation.RequestState | None, *, refused: str = "", scopes: Sequence[str] = ()
    ) -> RequestCredentials:
        """Raises NoConnectionError if the request cannot go on without a credential that the user lacks.

        For an upstream that is an MCP service, `refused` is a token that it refused, and `scopes` some that it demands.
        """
        messages = state.messages if state else []
        found = RequestCredentials(dict(self._fixed_headers))
        for required in self._required_for_batch(messages):
            is_upstreams_own = required in self._for_every_request
            wanted = connections.Wanted(required.service, required.scopes)
            if is_upstreams_own:
                may_sign_out = _are_all_opening(messages)
                wanted = connections.Wanted(required.service, [*required.scopes, *scopes], refused, may_sign_out)
            try:
                credential = await connections.get_credential(caller, state, wanted)
            except connections.NotConnectedError as error:
                if error.is_mcp and is_upstreams_own:
                    raise  # Without a token, it would refuse, or list nothing.
                found.advice_if_refused = _go_on_without(state, error)
                continue
            found.headers[required.header] = _header_value(required.header, credential.value, required.prefix)
            found.advice_if_refused = (
                "The MCP server refused your credential. "
                f"Remove the connection at {account_url(caller)}, and connect again."
            )
            if credential.is_mcp and is_upstreams_own:
                found.mcp_token = credential.value
        return found

    def _required_for_batch(self, messages: list[Message]) -> list[RequiredConnection]:
        if not messages:
            return self._for_every_request
        first, *others = [self._required_for(message) for message in messages]
        # Headers are the whole batch's, so each tool would see the other's credential.
        if any(required != first for required in others):
            raise NoConnectionError("These calls need different connections, and so cannot share a batch.")
        return first

    def _required_for(self, message: Message) -> list[RequiredConnection]:
        tool = message["params"]["name"] if message.get("method") == "tools/call" else ""
        if tool in self._by_tool:
            return [*self._for_every_request, self._by_tool[tool]]
        return self._for_every_request


def _parse_fixed_credential(options: Mapping[str, Any]) -> dict[str, str]:
    header = _parse_header_name("credential_header", options.get("credential_header", "authorization"))
    if "credential_env" in options:
        credential = from_environment("credential_env", options["credential_env"])
        return {header: _header_value(header, credential)}
    if "credential_header" in options:
        raise InputError("credential_header needs credential_env")
    return {}


@dataclass(frozen=True)
class ServiceCredentials:
    by_service: dict[str, str]
    advice_if_missing: str
    """What the user can do about a service that has no credential here. Empty if all have one."""


async def for_services(
    caller: Caller, state: elicitation.RequestState | None, services: Sequence[str]
) -> ServiceCredentials:
    """For a child's environment. Raises NoConnectionError if the request cannot go on without one that is lacking."""
    by_service = {}
    advice = ""
    for service in services:
        try:
            by_service[service] = (await connections.get_credential(caller, state, connections.Wanted(service))).value
        except connections.NotConnectedError as error:
            advice = _go_on_without(state, error)
    return ServiceCredentials(by_service, advice)


def no_connection_response(scope: Scope, failure: str) -> Response:
    """As when a tool fails for want of a connection, the guard may put an elicitation in this error's place."""
    state: elicitation.RequestState = scope[elicitation.SCOPE_KEY]
    state.failure = failure
    return rpc_error_response(state.messages, failure)


def _are_all_opening(messages: Sequence[Message]) -> bool:
    return bool(messages) and all(_OPENING_METHOD.fullmatch(message.get("method", "")) for message in messages)


def _go_on_without(state: elicitation.RequestState | None, error: connections.NotConnectedError) -> str:
    """Raise the error unless the request only sets a client up. Return what to tell the user if that fails."""
    if state is None or not all(map(_may_go_without_credential, state.messages)):
        raise error
    state.failure = None
    return str(error)


def _may_go_without_credential(message: Message) -> bool:
    is_response = "method" not in message
    return is_response or _SET_UP_METHOD.fullmatch(message["method"]) is not None
