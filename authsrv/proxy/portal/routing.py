"""Which member a request of the client's is for, and what that member calls the thing."""

from contextlib import suppress

from authsrv.guard import UnreachableError
from authsrv.protocol import text
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import JsonObject
from authsrv.protocol.mcp.message import Message
from authsrv.proxy.portal import names, rewriting
from authsrv.proxy.portal.client import PortalClient
from authsrv.proxy.portal.lists import Lists
from authsrv.proxy.portal.member_client import MemberClient, SharedState
from authsrv.proxy.portal.rosters import Roster

_METHODS_WITH_URI = ("resources/read", "resources/subscribe", "resources/unsubscribe")
ROUTED_METHODS = frozenset(
    ("tools/call", "prompts/get", "completion/complete", *_METHODS_WITH_URI, *jsonrpc.TASK_METHODS)
)


class NoMemberError(Exception):
    """The message says so, for the model. It is the same whether or not there is such a member."""


class Router:
    """For one request."""

    def __init__(self, shared: SharedState, lists: Lists, client: PortalClient, roster: Roster) -> None:
        self._shared = shared
        self._lists = lists
        self._client = client
        self.roster = roster

    def every_member(self) -> list[MemberClient]:
        return [MemberClient(self._shared, self._client, member) for member in self.roster.members.values()]

    def member(self, short_name: str) -> MemberClient | None:
        member = self.roster.members.get(short_name)
        return MemberClient(self._shared, self._client, member) if member else None

    async def route(self, request: Message) -> tuple[MemberClient, JsonObject]:
        """Return the member, and the parameters as it must get them. Raises NoMemberError."""
        params = request.params
        if request.method in ("tools/call", "prompts/get"):
            list_method = "tools/list" if request.method == "tools/call" else "prompts/list"
            member, name = await self._by_name(params["name"], list_method)
            changed: JsonObject = {"name": name}
        elif request.method in jsonrpc.TASK_METHODS:
            short_name, task_id = names.split(params["taskId"])
            member = self._require(short_name, "task", params["taskId"])
            changed = {"taskId": task_id}
        elif request.method != "completion/complete":
            member, uri = self._by_uri(params.get("uri", ""))
            changed = {"uri": uri}
        elif params["ref"].get("type") == "ref/prompt":
            member, name = await self._by_name(params["ref"]["name"], "prompts/list")
            changed = {"ref": params["ref"] | {"name": name}}
        else:
            member, uri = self._by_uri(params["ref"]["uri"])
            changed = {"ref": params["ref"] | {"uri": uri}}
        rewriting.unmark_related_task(member.member.short_name, request)
        return member, params | changed

    def _by_uri(self, uri: str) -> tuple[MemberClient, str]:
        short_name, own = names.split_uri(uri)
        return self._require(short_name, "resource", uri), own

    async def _by_name(self, name: str, list_method: str) -> tuple[MemberClient, str]:
        short_name, own = names.split(name)
        is_prefixed = short_name in self.roster.members or self._is_any_members(short_name)
        if not is_prefixed and list_method == "tools/list" and (of_app := await self._app_with_tool(name)):
            return of_app, name
        member = self._require(short_name, "tool" if list_method == "tools/list" else "prompt", name)
        if names.may_be_shortened(name):
            return member, await self._unshortened(member, name, list_method)
        return member, own

    async def _unshortened(self, member: MemberClient, name: str, list_method: str) -> str:
        def is_it(entry: JsonObject) -> bool:
            return names.name_for_client(member.member.short_name, entry["name"]) == name

        found = await self._lists.find([member], list_method, is_it)
        found = found or await self._lists.find([member], list_method, is_it, afresh=True)
        if not found:
            raise NoMemberError(
                f"{member.member.label} does not list {text.clean(name, 200)} for this user just now. It may be "
                "unavailable, or may no longer offer that. Fetch the list again."
            )
        return str(found[0][1]["name"])

    def _is_any_members(self, short_name: str) -> bool:
        """Such a name stays that member's even when it is not ticked, since a client's list may be out of date."""
        return any(route.listing.short_name == short_name for route in self.roster.routes.values())

    async def _app_with_tool(self, name: str) -> MemberClient | None:
        """An MCP App's page calls its server's tools by their own names, and nothing says which page is calling."""
        found = await self._lists.find(self.every_member(), "tools/list", lambda tool: tool["name"] == name)
        if len(found) != 1 or not rewriting.is_of_an_app(found[0][1]):
            return None
        member = found[0][0]
        with suppress(UnreachableError):  # A tool that is hidden from this user counts too.
            others = set(await self._shared.issuer.members_with_tool(name)) - {member.member.id}
            if others.isdisjoint(other.id for other in self.roster.members.values()):
                return member
        return None

    def _require(self, short_name: str, kind: str, name: str) -> MemberClient:
        if member := self.member(short_name):
            return member
        raise NoMemberError(
            f"None of the MCP servers that this app may use has the {kind} {text.clean(name, 200)}. Use the names as "
            f"they are listed. If a server is gone, and the user may still use it, they can tick it again at "
            f"{self.roster.settings_url}"
        )
