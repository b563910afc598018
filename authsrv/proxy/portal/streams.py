"""A client's listening stream at the portal, which one stream from each of its members feeds."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from authsrv.guard.call.reply import Reply
from authsrv.guard.http.outbound import ResponseWriter
from authsrv.protocol.errors import Refusal
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import JsonObject, object_at
from authsrv.protocol.mcp.message import Message
from authsrv.proxy import eras
from authsrv.proxy.backends.outbox import Outbox
from authsrv.proxy.portal import lists, names
from authsrv.proxy.portal.client import PortalClient
from authsrv.proxy.portal.member_client import MemberClient, SharedState
from authsrv.proxy.portal.member_stream import LIST_CHANGES, MemberStream
from authsrv.proxy.portal.rosters import Roster


class Streams:
    """The open ones of this process."""

    def __init__(self) -> None:
        self._by_user: dict[str, set[Stream]] = {}

    @contextmanager
    def including(self, stream: "Stream") -> Iterator[None]:
        client = stream.client
        for earlier in self._of(client) if client.session else ():
            earlier.outbox.end()  # A session gets each notification once.
        self._by_user.setdefault(client.user, set()).add(stream)
        try:
            yield
        finally:
            self._by_user[client.user].discard(stream)
            if not self._by_user[client.user]:
                del self._by_user[client.user]

    def _of(self, client: PortalClient) -> list["Stream"]:
        return [stream for stream in self._by_user.get(client.user, ()) if stream.client.key == client.key]

    def announce_change(self, client: PortalClient, list_method: str) -> None:
        """`list_method` is such as tools/list."""
        self.pass_on(client, Message.notification(f"notifications/{list_method.partition('/')[0]}/list_changed"))

    def pass_on(self, client: PortalClient, list_change: Message) -> None:
        for stream in self._of(client) if list_change.method in LIST_CHANGES else ():
            stream.deliver(Message.notification(str(list_change.method)))

    def end(self, client: PortalClient) -> None:
        for stream in self._of(client):
            stream.outbox.end()


class Stream:
    def __init__(
        self, shared: SharedState, client: PortalClient, response: ResponseWriter, least_level: Callable[[], int | None]
    ) -> None:
        self.client = client
        self.outbox = Outbox(client.request, response, is_modern=client.is_modern)
        self._least_level = least_level
        self._shared = shared
        self._listen = client.request.sole_request
        """None for a legacy client, which has sent a GET."""
        self._wanted = object_at(self._listen.params, "notifications") if self._listen else {}
        self._members: dict[str, tuple[object, MemberStream, asyncio.Task[None]]] = {}
        """By short name, each with the access that it began under."""
        self._held_back: list[Message] | None = [] if self._listen else None
        """What has come before the acknowledgement."""

    async def run(self, roster: Roster) -> None:
        following = asyncio.create_task(self._follow(roster))
        try:
            with closing(self.outbox):
                self.outbox.keep_open()
                await self.outbox.deliver(timeout=None, until_client_leaves=True)
        finally:
            tasks = [following, *(task for _, _, task in self._members.values())]
            for task in tasks:
                task.cancel()

    async def _follow(self, roster: Roster) -> None:
        """Keep one stream from each member that is ticked, and tell the client when they change."""
        self._listen_to(roster)
        if self._listen:
            await self._acknowledge()
        request = self.client.request
        has_polled = asyncio.Event()
        request.link.poll_listeners.add(has_polled.set)
        try:
            while await has_polled.wait():
                has_polled.clear()
                if not self._shared.rosters.is_current(roster, request):
                    roster = await self._shared.rosters.of(request)
                    if self._listen_to(roster):
                        self.announce_every_list()
        except Refusal:
            self.outbox.end()
        finally:
            request.link.poll_listeners.discard(has_polled.set)

    def _listen_to(self, roster: Roster) -> bool:
        """Return whether anything has changed."""
        wanted = {name: member.access for name, member in roster.members.items()}
        ended = [name for name, (access, _, _) in self._members.items() if wanted.get(name) != access]
        for name in ended:
            self._members.pop(name)[2].cancel()
        new = wanted.keys() - self._members.keys()
        for name in new:
            member = MemberClient(self._shared, self.client, roster.members[name])
            stream = MemberStream(member, self._wanted_of(name), self.deliver, self.announce_every_list)
            self._members[name] = (wanted[name], stream, asyncio.create_task(stream.run()))
        return bool(ended or new)

    def _wanted_of(self, short_name: str) -> JsonObject:
        """The filter of a subscription at this member."""
        if self._listen is None:
            return dict.fromkeys(LIST_CHANGES.values(), True)
        wanted: JsonObject = {key: True for key in LIST_CHANGES.values() if self._wanted.get(key) is True}
        for key, split in (("resourceSubscriptions", names.split_uri), ("taskIds", names.split)):
            if its_own := [own for member, own in map(split, self._wanted.get(key) or ()) if member == short_name]:
                wanted[key] = its_own
        return wanted

    async def _acknowledge(self) -> None:
        """Only once the members listen, so that the client misses nothing that it causes afterwards."""
        with suppress(TimeoutError):
            async with asyncio.timeout(lists.WAIT):
                for _, stream, _ in self._members.values():
                    await stream.has_tried.wait()
        honoured: JsonObject = {key: True for key in LIST_CHANGES.values() if self._wanted.get(key) is True}
        for key, mark in (("resourceSubscriptions", names.uri_for_client), ("taskIds", names.prefixed)):
            for name, (_, stream, _) in self._members.items():
                if its_own := stream.wanted.get(key):
                    honoured.setdefault(key, []).extend(mark(name, own) for own in its_own)
        held_back, self._held_back = self._held_back or [], None
        self._send(Message.notification("notifications/subscriptions/acknowledged", {"notifications": honoured}))
        for message in held_back:
            self._send(message)

    def announce_every_list(self) -> None:
        for method in LIST_CHANGES:
            self.deliver(Message.notification(method))

    def deliver(self, message: Message) -> None:
        """For a message that has its member in its names already."""
        if is_below_level(message, self._least_level()):
            return
        filter_key = LIST_CHANGES.get(str(message.method))
        if self._listen and filter_key and self._wanted.get(filter_key) is not True:
            return
        if self._held_back is None:
            self._send(message)
        elif len(self._held_back) < 100:
            self._held_back.append(message)

    def _send(self, message: Message) -> None:
        meta = {key: value for key, value in message.meta.items() if key != jsonrpc.SUBSCRIPTION_KEY}
        if self._listen:
            meta[jsonrpc.SUBSCRIPTION_KEY] = self._listen.id
        if meta or "_meta" in message.params:
            message.set_params(message.params | {"_meta": meta})
        self.outbox.pass_on(Reply(message.encode()))


def is_below_level(message: Message, least_level: int | None) -> bool:
    level = message.params.get("level")
    is_log = message.method == "notifications/message" and level in eras.LOG_LEVELS
    return is_log and eras.LOG_LEVELS.index(level) < (least_level or 0)
