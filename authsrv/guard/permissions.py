"""Which scopes each operation needs."""

from collections.abc import Iterable, Mapping, Set

from authsrv.guard import config
from authsrv.protocol import text
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import jsonrpc, uris
from authsrv.protocol.mcp.jsonrpc import RpcError
from authsrv.protocol.mcp.message import Message
from authsrv.protocol.mcp.tools import MAX_TOOLS, is_usable_name
from authsrv.protocol.mcp.uris import UriPattern

_FOLDED_METHODS = frozenset(map(jsonrpc.fold, jsonrpc.METHODS))
_METHOD_THAT_USES = {"tool": "tools/call", "prompt": "prompts/get", "resource": "resources/read"}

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


class _ScopesByUri:
    """The `resources` option."""

    def __init__(self, given: object) -> None:
        self._scopes: dict[UriPattern, list[str]] = {}
        for pattern, scopes in config.scope_map("resources", given).items():
            if ":" not in pattern and pattern != "*":
                raise InputError(f"resources: {pattern!r} is not a URI pattern such as notes://private/*")
            self._scopes.setdefault(UriPattern.parse(pattern), []).extend(scopes)
        self.all_scopes = [scope for scopes in self._scopes.values() for scope in scopes]

    def scopes_if_listed(self, uri: str, deny_unlisted: bool) -> Needed:
        """The scopes of every pattern that matches any likely reading of the URI."""
        if not self._scopes:
            return None
        if uris.could_lead_elsewhere(uri):
            raise RpcError(
                jsonrpc.INVALID_PARAMS, "A resource URI may not hold . or .. segments or control characters."
            )
        if deny_unlisted and not any(pattern.matches_strictly(uri) for pattern in self._scopes):
            return None
        readings = uris.likely_readings(uri)
        matching = [pattern for pattern in self._scopes if pattern.matches_any(readings)]
        if not matching:
            return None
        return [scope for pattern in matching for scope in self._scopes[pattern]]


class Permissions:
    """The options that say which scopes an operation needs, validated. It never changes once it is made."""

    def __init__(
        self,
        scopes: object,
        tools: object,
        prompts: object,
        resources: object,
        methods: object,
        unlisted: object,
        public_tools: object,
    ) -> None:
        self.base_scopes = tuple(config.scope_list("scopes", scopes))
        self._deny_unlisted = config.choice("unlisted", unlisted, ("allow", "deny")) == "deny"
        self._methods = _ScopesByName("methods", methods)
        self.public_tools = _parse_public_tools(public_tools)
        self._tools = _ScopesByName("tools", tools)
        self._tables: dict[str, _ScopesByName | _ScopesByUri] = {
            "tool": self._tools,
            "prompt": _ScopesByName("prompts", prompts),
            "resource": _ScopesByUri(resources),
        }
        self.limits_resources = self._deny_unlisted or bool(resources)
        self.tool_names = tuple(dict.fromkeys([*self._tools.exact, *sorted(self.public_tools)]))
        self._scopes_for_any_tool = self._methods.exact.get("tools/call", [])
        for method in self._methods.exact.keys() - jsonrpc.METHODS:
            if hint := text.did_you_mean(method.lower(), jsonrpc.METHODS, cutoff=0.88):
                raise InputError(f"methods: {method!r} is not an MCP method.{hint}")
        for name in self.public_tools:
            if needed := self.scopes_for_tool(name):
                raise InputError(f"public_tools: {name} cannot be public and also need {' '.join(needed)}")

    @property
    def all_scopes(self) -> list[str]:
        """Every scope that some operation needs."""
        tables = (self._methods, *self._tables.values())
        return list(dict.fromkeys([*self.base_scopes, *(scope for table in tables for scope in table.all_scopes)]))

    def needed(self, message: Message) -> list[str]:
        """The scopes that a message needs beyond the base ones. Raises UnlistedError or RpcError to refuse it."""
        method = message.method
        if method == "tools/call":  # A short cut for the usual case, a listed tool.
            tool_scopes = self._tools.exact.get(message.params["name"])
            if tool_scopes is not None:
                return self._scopes_for_any_tool + tool_scopes
        if method is None:  # The client's response to a request of the server's.
            return []
        if method.startswith("notifications/") and not message.is_request:
            return []
        needed = list(self._needed_for_method(method))
        called = message.target
        for kind, name in [called] if called else message.referred_targets:
            if kind != "method":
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
        if needed is None and self._deny_unlisted and not (kind == "tool" and name in self.public_tools):
            raise UnlistedError(f"{kind} {name[:100]}")
        return needed or []

    def scopes_for_tool(self, name: str) -> list[str]:
        """Those that a call needs beyond the base ones."""
        return self._scopes_for_any_tool + (self._tools.scopes_if_listed(name, self._deny_unlisted) or [])

    def names_method(self, method: str) -> bool:
        return method in self._methods.exact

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
            needed = self.needed(Message.request(0, _METHOD_THAT_USES[kind], params))
        except (UnlistedError, RpcError):
            return False
        return held_scopes >= set(needed)


def _parse_public_tools(given: object) -> frozenset[str]:
    items = config.strings("public_tools", () if given is None else given)
    names = frozenset(name.strip() for item in items for name in item.strip(",").split(","))
    for name in names:
        if "*" in name or not is_usable_name(name):
            raise InputError(f"public_tools: {text.clean(name, 60)!r} is not a tool's name. There are no patterns")
    if len(names) > MAX_TOOLS:
        raise InputError(f"public_tools may name at most {MAX_TOOLS:,} tools")
    return names


def with_implied(held_scopes: Iterable[str], implies: Mapping[str, Iterable[str]]) -> list[str]:
    scopes = list(held_scopes)
    for scope in scopes:  # The list grows as the loop goes, so implications chain.
        scopes += [implied for implied in implies.get(scope, ()) if implied not in scopes]
    return scopes
