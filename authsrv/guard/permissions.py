"""Which scopes each operation needs."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote

from pydantic_core import Url

from authsrv.guard import config
from authsrv.protocol import jsonrpc, text, urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.jsonrpc import Message, RpcError

_FOLDED_METHODS = frozenset(map(jsonrpc.fold, jsonrpc.METHODS))
_METHOD_THAT_USES = {"tool": "tools/call", "prompt": "prompts/get", "resource": "resources/read"}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")

Needed = list[str] | None
"""The scopes beyond the base ones, or None for something that is not listed."""


class UnlistedError(Exception):
    """With unlisted="deny", an operation that no option lists. The message names it."""


class _ScopesByName:
    """The `tools`, `prompts` or `methods` option."""

    def __init__(self, option: str, given: object) -> None:
        self.exact = config.scope_map(option, given)
        self._folded: dict[str, list[str]] = {}
        for name, needed in self.exact.items():
            if "*" in name:
                raise InputError(f"{option}: {name!r} would match nothing, as names are not patterns; list each one")
            self._folded.setdefault(jsonrpc.fold(name), []).extend(needed)
        self.all_scopes = [scope for needed in self.exact.values() for scope in needed]

    def scopes_if_listed(self, name: str, deny_unlisted: bool) -> Needed:
        if name in self.exact:
            return self.exact[name]
        if not self.exact:
            return None
        if deny_unlisted:  # A near spelling counts as unlisted, and so is refused.
            return None
        # A server that is lax about spelling would run the listed one, so a near spelling needs its scopes.
        name_without_namespace = jsonrpc.fold_fastmcp_alias(name)
        if name_without_namespace is None:
            return self._folded.get(jsonrpc.fold(name))
        needed = []
        for folded_name, scopes in self._folded.items():
            if folded_name.endswith(name_without_namespace):
                needed += scopes
        return needed


@dataclass(frozen=True)
class _UriPattern:
    regex: re.Pattern[str]
    slashes: int | None
    """How many a URI must have to count as listed, as each {name} stands for one segment. None for any number."""
    scopes: list[str]

    @classmethod
    def parse(cls, pattern: str, scopes: list[str]) -> "_UriPattern":
        if ":" not in pattern and pattern != "*":
            raise InputError(f"resources: {pattern!r} is not a URI pattern such as notes://private/*")
        glob = _normalize(re.sub(r"\{[^}]*\}", "*", pattern))
        glob = re.sub(r"[\[?]", r"[\g<0>]", glob)  # To fnmatch, [ and ? would be wildcards too.
        spans_segments = re.search(r"\*|\{[+/]", pattern)  # *, or RFC 6570's {+name} and {/name}
        slashes = None if spans_segments else _normalize(pattern).count("/")
        return cls(re.compile(fnmatch.translate(glob)), slashes, scopes)

    def matches_strictly(self, normalized_uri: str) -> bool:
        """To count as listed, a URI must match strictly. To need the scopes, it only has to match `regex`."""
        return self.regex.match(normalized_uri) is not None and self.slashes in (None, normalized_uri.count("/"))


class _ScopesByUri:
    """The `resources` option."""

    def __init__(self, given: object) -> None:
        scopes_by_pattern = config.scope_map("resources", given)
        self._patterns = [_UriPattern.parse(pattern, scopes) for pattern, scopes in scopes_by_pattern.items()]
        self.all_scopes = [scope for pattern in self._patterns for scope in pattern.scopes]

    def scopes_if_listed(self, uri: str, deny_unlisted: bool) -> Needed:
        """The scopes of every pattern that matches any likely reading of the URI."""
        if not self._patterns:
            return None
        without_query = _without_query(uri)
        if _CONTROL_CHARACTER.search(uri) or urls.has_dot_segment(without_query.replace(":", "/").strip()):
            raise RpcError(
                jsonrpc.INVALID_PARAMS, "A resource URI may not hold . or .. segments or control characters."
            )
        normalized = _normalize(without_query)
        if deny_unlisted and not any(pattern.matches_strictly(normalized) for pattern in self._patterns):
            return None
        readings = _likely_readings(uri)
        matching = [pattern for pattern in self._patterns if any(map(pattern.regex.match, readings))]
        if not matching:
            return None
        return [scope for pattern in matching for scope in pattern.scopes]


def _likely_readings(uri: str) -> set[str]:
    """What a server might take the URI for: with and without its query, and with and without a trailing slash."""
    spellings = {uri}
    with suppress(ValueError):  # As mcp 1.x reads it: without a default port, an empty user or file://localhost.
        spellings.add(str(Url(uri)))
    readings = set()
    for spelling in spellings:
        for reading in (_normalize(spelling), _normalize(_without_query(spelling))):
            readings |= {reading, reading.rstrip("/"), f"{reading}/"}
    return readings


def _without_query(uri: str) -> str:
    """The URI up to its query or fragment."""
    return re.split("[?#]", uri)[0]


def _normalize(uri: str) -> str:
    """Decode, fold the case, and make each run of slashes or backslashes one slash."""
    decoded = unquote(unquote(uri.strip()))  # Twice, since a framework may decode it and then a handler again.
    return re.sub(r"[/\\]+", "/", decoded.casefold())


class Permissions:
    """The options that say which scopes an operation needs, validated. It never changes once it is made."""

    def __init__(
        self, scopes: object, tools: object, prompts: object, resources: object, methods: object, unlisted: object
    ) -> None:
        self.base_scopes = tuple(config.scope_list("scopes", scopes))
        self._deny_unlisted = config.choice("unlisted", unlisted, ("allow", "deny")) == "deny"
        self._methods = _ScopesByName("methods", methods)
        self._tools = _ScopesByName("tools", tools)
        self._tables: dict[str, _ScopesByName | _ScopesByUri] = {
            "tool": self._tools,
            "prompt": _ScopesByName("prompts", prompts),
            "resource": _ScopesByUri(resources),
        }
        self.limits_resources = self._deny_unlisted or bool(resources)
        self.tool_names = tuple(self._tools.exact)
        self._scopes_for_any_tool = self._methods.exact.get("tools/call", [])
        for method in self._methods.exact.keys() - jsonrpc.METHODS:
            if hint := text.did_you_mean(method.lower(), jsonrpc.METHODS, cutoff=0.88):
                raise InputError(f"methods: {method!r} is not an MCP method.{hint}")

    @property
    def all_scopes(self) -> list[str]:
        """Every scope that some operation needs."""
        tables = (self._methods, *self._tables.values())
        return list(dict.fromkeys([*self.base_scopes, *(scope for table in tables for scope in table.all_scopes)]))

    def needed(self, message: Message) -> list[str]:
        """The scopes that a message needs beyond the base ones. Raises UnlistedError or RpcError to refuse it."""
        method = message.get("method")
        if method == "tools/call":  # A short cut for the usual case, a listed tool.
            tool_scopes = self._tools.exact.get(message["params"]["name"])
            if tool_scopes is not None:
                return self._scopes_for_any_tool + tool_scopes
        if method is None:  # The client's response to a request of the server's.
            return []
        if method.startswith("notifications/") and "id" not in message:
            return []
        needed = list(self._needed_for_method(method))
        for kind, name in _targets(method, message.get("params") or {}):
            needed += self._look_up(self._tables[kind], kind, name)
        return needed

    def _needed_for_method(self, method: str) -> list[str]:
        if method in jsonrpc.METHODS:
            return self._methods.exact.get(method, [])
        if jsonrpc.fold(method) in _FOLDED_METHODS:
            raise RpcError(jsonrpc.INVALID_REQUEST, f"The method {method[:60]!r} could be mistaken for another.")
        return self._look_up(self._methods, "method", method)

    def _look_up(self, table: _ScopesByName | _ScopesByUri, kind: str, name: str) -> list[str]:
        needed = table.scopes_if_listed(name, self._deny_unlisted)
        if needed is None and self._deny_unlisted:
            raise UnlistedError(f"{kind} {name[:100]}")
        return needed or []

    def lists(self, name: object) -> bool:
        """Whether `tools`, `prompts` or `resources` has an entry for this name, or for a near spelling of it."""
        if not isinstance(name, str):
            return False
        kinds = ("tool", "prompt", "resource") if ":" in name else ("tool", "prompt")
        return any(self._tables[kind].scopes_if_listed(name, deny_unlisted=False) is not None for kind in kinds)

    def may_use(self, kind: str, name: object, held_scopes: Set[str]) -> bool:
        """Whether a caller with these scopes could use the tool, prompt or resource."""
        if not isinstance(name, str):
            return False
        params = {"uri": name} if kind == "resource" else {"name": name}
        try:
            needed = self.needed({"method": _METHOD_THAT_USES[kind], "params": params})
        except (UnlistedError, RpcError):
            return False
        return held_scopes >= set(needed)


def _targets(method: str, params: Message) -> Iterator[tuple[str, str]]:
    """The kind and name of each tool, prompt or resource that a request acts on."""
    if method == "tools/call":
        yield "tool", params["name"]
    elif method == "prompts/get":
        yield "prompt", params["name"]
    elif method in ("resources/read", "resources/subscribe"):
        yield "resource", params["uri"]
    elif method == "skills/get":
        yield "resource", params.get("uri", "")
    elif method == "resources/directory/read":
        yield "resource", params.get("uri", "") + "/"  # So that skill://name/* lists the folder itself.
    elif method == "completion/complete":
        ref = params["ref"]
        if ref.get("type") == "ref/prompt":
            yield "prompt", ref["name"]
        else:
            yield "resource", ref["uri"]
    elif method == "subscriptions/listen":
        for uri in jsonrpc.object_at(params, "notifications").get("resourceSubscriptions") or ():
            yield "resource", uri


def with_implied(held_scopes: Iterable[str], implies: Mapping[str, Iterable[str]]) -> list[str]:
    scopes = list(held_scopes)
    for scope in scopes:  # The list grows as the loop goes, so implications chain.
        scopes += [implied for implied in implies.get(scope, ()) if implied not in scopes]
    return scopes
