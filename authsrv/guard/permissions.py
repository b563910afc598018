"""Which scopes each operation needs."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from urllib.parse import unquote

from pydantic import AnyUrl

from authsrv.guard import config
from authsrv.protocol import jsonrpc, text, urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.jsonrpc import Message, RpcError

_KNOWN_METHODS = jsonrpc.TASK_METHODS | {
    *("initialize", "ping", "server/discover", "logging/setLevel", "subscriptions/listen", "completion/complete"),
    *("tools/list", "tools/call", "prompts/list", "prompts/get", "tasks/list"),
    *("resources/list", "resources/templates/list", "resources/read", "resources/subscribe", "resources/unsubscribe"),
}
_FOLDED_METHODS = frozenset(map(jsonrpc.fold, _KNOWN_METHODS))
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_HASHED = re.compile(r"_*[0-9a-f]{12}_(.+)", re.DOTALL)  # FastMCP also answers to some tools under such a prefix.

Needed = list[str] | None
"""The scopes beyond the base ones, or None for something that is not listed."""


class UnlistedError(Exception):
    pass


class _ByName:
    def __init__(self, option: str, given: object) -> None:
        self.exact = config.scope_map(option, given)
        self._folded: dict[str, list[str]] = {}
        for name, needed in self.exact.items():
            if "*" in name:
                raise InputError(f"{option}: {name!r} would match nothing, as names are not patterns; list each one")
            self._folded.setdefault(jsonrpc.fold(name), []).extend(needed)

    def needed(self, name: str, strict: bool) -> Needed:
        if name in self.exact or strict or not self.exact:
            return self.exact.get(name)
        # A server that is lax about spelling would run the listed one, so a near spelling needs its scopes.
        if hashed := _HASHED.fullmatch(name):  # That alias leaves out the tool's namespace.
            local = jsonrpc.fold(hashed[1])
            return [one for folded, needed in self._folded.items() if folded.endswith(local) for one in needed]
        return self._folded.get(jsonrpc.fold(name))


class _ByUri:
    def __init__(self, given: object) -> None:
        self._patterns = []
        self._depths: list[int | None] = []
        for pattern, needed in config.scope_map("resources", given).items():
            if ":" not in pattern and pattern != "*":
                raise InputError(f"resources: {pattern!r} is not a URI pattern such as notes://private/*")
            glob = re.sub(r"[\[?]", r"[\g<0>]", _plain(re.sub(r"\{[^}]*\}", "*", pattern)))
            self._patterns.append((re.compile(fnmatch.translate(glob)), needed))
            # Each {name} stands for one segment, so a URI that the pattern lists has as many as the pattern.
            self._depths.append(None if re.search(r"\*|\{[+/]", pattern) else _plain(pattern).count("/"))

    def needed(self, uri: str, strict: bool) -> Needed:
        """The scopes of every pattern that matches any likely reading of the URI."""
        if not self._patterns:
            return None
        if _CONTROL.search(uri) or urls.has_dot_segment(re.split("[?#]", uri)[0].replace(":", "/").strip()):
            raise RpcError(
                jsonrpc.INVALID_PARAMS, "A resource URI may not hold . or .. segments or control characters."
            )
        bare = _plain(re.split("[?#]", uri)[0])
        if strict and not any(
            pattern.match(bare) and depth in (None, bare.count("/"))
            for (pattern, _), depth in zip(self._patterns, self._depths, strict=True)
        ):
            return None
        spellings = {uri}
        with suppress(ValueError):  # As mcp 1.x reads it: without a default port, an empty user or file://localhost.
            spellings.add(str(AnyUrl(uri)))
        readings = {_plain(one) for one in spellings} | {_plain(re.split("[?#]", one)[0]) for one in spellings}
        readings |= {one.rstrip("/") for one in readings} | {f"{one}/" for one in readings}
        found = [needed for pattern, needed in self._patterns if any(map(pattern.match, readings))]
        return [name for needed in found for name in needed] if found else None


def _plain(uri: str) -> str:
    return re.sub(r"[/\\]+", "/", unquote(unquote(uri.strip())).casefold())


class Permissions:
    def __init__(
        self, scopes: object, tools: object, prompts: object, resources: object, methods: object, unlisted: object
    ) -> None:
        self.base = config.scope_list("scopes", scopes)
        self._strict = config.choice("unlisted", unlisted, ("allow", "deny")) == "deny"
        self._methods = _ByName("methods", methods)
        self._tables: dict[str, _ByName | _ByUri] = {
            "tool": _ByName("tools", tools),
            "prompt": _ByName("prompts", prompts),
            "resource": _ByUri(resources),
        }
        for_calls = self._methods.exact.get("tools/call", [])
        self._by_tool = {name: for_calls + needed for name, needed in config.scope_map("tools", tools).items()}
        for method in self._methods.exact.keys() - _KNOWN_METHODS:
            if hint := text.did_you_mean(method.lower(), _KNOWN_METHODS, cutoff=0.88):
                raise InputError(f"methods: {method!r} is not an MCP method.{hint}")

    def needed(self, message: Message) -> list[str]:
        """Raises UnlistedError in strict mode. A client's response needs nothing; nor does a real notification."""
        method = message.get("method")
        if method == "tools/call" and (known := self._by_tool.get(message["params"]["name"])) is not None:
            return known
        if method is None or (method.startswith("notifications/") and "id" not in message):
            return []
        if method in _KNOWN_METHODS:
            needed = list(self._methods.exact.get(method, ()))
        elif jsonrpc.fold(method) in _FOLDED_METHODS:
            raise RpcError(jsonrpc.INVALID_REQUEST, f"The method {method[:60]!r} could be mistaken for another.")
        else:
            needed = list(self._listed("method", method, self._methods.needed(method, self._strict)))
        for kind, name in _targets(method, message.get("params") or {}):
            needed += self._listed(kind, name, self._tables[kind].needed(name, self._strict))
        return needed

    def _listed(self, kind: str, name: str, needed: Needed) -> list[str]:
        if needed is None and self._strict:
            raise UnlistedError(f"{kind} {name[:100]}")
        return needed or []

    def may_use(self, kind: str, name: object, held: Set[str]) -> bool:
        method = {"tool": "tools/call", "prompt": "prompts/get", "resource": "resources/read"}[kind]
        try:
            return isinstance(name, str) and held >= set(
                self.needed({"method": method, "params": {"name": name, "uri": name}})
            )
        except (UnlistedError, RpcError):
            return False


def _targets(method: str, params: Message) -> Iterator[tuple[str, str]]:
    if method == "tools/call":
        yield "tool", params["name"]
    elif method == "prompts/get":
        yield "prompt", params["name"]
    elif method in ("resources/read", "resources/subscribe"):
        yield "resource", params["uri"]
    elif method == "completion/complete":
        ref = params["ref"]
        yield ("prompt", ref["name"]) if ref.get("type") == "ref/prompt" else ("resource", ref["uri"])
    elif method == "subscriptions/listen":
        for uri in (params.get("notifications") or {}).get("resourceSubscriptions") or ():
            yield "resource", uri


def with_implied(held: Iterable[str], implies: dict[str, list[str]]) -> list[str]:
    found = list(held)
    for name in found:  # Grows as it goes, so implications chain.
        found += [implied for implied in implies.get(name, ()) if implied not in found]
    return found
