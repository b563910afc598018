"""What a command would offer each user, as far as that is known without starting their process.

It is known from the user's own last process. For a user who has had none, it is known from authsrv's own. Nothing that
one user's process has said is ever shown to another.
"""

import asyncio
import hashlib
from collections.abc import Callable, Collection
from contextlib import suppress

from authsrv import user_folders
from authsrv.guard.issuer.link import IssuerLink
from authsrv.guard.issuer.rule_follower import RulesUnavailableError
from authsrv.guard.shares import SharedCache
from authsrv.outbound.tool_listing import ListingError
from authsrv.protocol import jsontext
from authsrv.protocol.errors import Refusal
from authsrv.protocol.mcp.tools import Viewer
from authsrv.proxy.backends.stdio import offers
from authsrv.proxy.backends.stdio.child import Child
from authsrv.proxy.backends.stdio.children import ChildKey
from authsrv.proxy.backends.stdio.command import Command
from authsrv.proxy.backends.stdio.offers import Offer, Preview
from authsrv.proxy.backends.stdio.revisions import Sender

_MAX_BYTES = 8 * 2**20
"""For one command."""


class KnownOffers:
    def __init__(self, command: Command) -> None:
        self.preview: Preview | None = None
        self._command = command
        self._by_client: SharedCache[tuple[object, ...], Offer] = SharedCache(_MAX_BYTES)
        self._learning: set[asyncio.Task[None]] = set()

    def find(self, key: ChildKey, client: Sender, services: Collection[str], link: IssuerLink) -> Offer | None:
        """`services` are those that the user has connected. A tool that has since been seen to change voids it."""
        offer = self._by_client.get(_cache_key(key, client, services))
        if offer is None and not services and not self._has_files(client):
            offer = self._previewed_for(client)
        with suppress(RulesUnavailableError):
            seen = link.tool_rules.judge().rulebook.tools
            if offer and all(name in seen and seen[name].digest == sent for name, sent in offer.tool_digests.items()):
                return offer
        return None

    def _previewed_for(self, client: Sender) -> Offer | None:
        if self.preview is None:
            return None
        offer = self.preview.for_modern if client.is_modern else self.preview.for_legacy
        capabilities = client.capabilities_for(modern_child=offer.server.is_modern, is_shared=self._command.is_shared)
        return None if capabilities and self.preview.varies_by_capabilities else offer

    def _has_files(self, client: Sender) -> bool:
        """What an earlier process of the user's has stored may change what the next one offers."""
        if self._command.is_shared:
            return False
        folders = self._command.launch_for(client.caller, {}).folders
        return any(folders.path(kind).exists() for kind in user_folders.LASTING_KINDS)

    def learn_from(self, child: Child, key: ChildKey, client: Sender, on_change: Callable[[], None]) -> None:
        """For a child that is starting. `on_change` is called if it offers something else than was known."""
        cache_key = _cache_key(key, client, child.recipe.credentials)
        expected = self._by_client.get(cache_key)
        if expected is None and not child.recipe.credentials:
            expected = self._previewed_for(client)
        task = asyncio.create_task(self._learn(child, client, cache_key, expected, on_change))
        self._learning.add(task)
        task.add_done_callback(self._learning.discard)

    async def _learn(
        self,
        child: Child,
        client: Sender,
        cache_key: tuple[object, ...],
        expected: Offer | None,
        on_change: Callable[[], None],
    ) -> None:
        caller = client.caller
        viewer = Viewer(caller.subject, caller.client_id, caller.organization)
        capabilities = client.capabilities_for(modern_child=True, is_shared=self._command.is_shared)
        try:
            await child.wait_for_start(child.recipe.start_within + 1)
            async with asyncio.timeout(child.recipe.start_within):
                offer = await offers.read(child, capabilities, viewer)
            _, calls = child.opened()
        except (ListingError, Refusal, TimeoutError):
            self._by_client.discard(cache_key)
            return
        if expected and offer.lists != expected.lists:  # The server has been updated, or it differs by user.
            self.preview = None
            self._by_client = SharedCache(_MAX_BYTES)
            on_change()
        self._by_client.put(caller.subject, cache_key, offer, offer.size)
        changes_so_far = calls.list_changes
        await asyncio.wait([child.task])
        if calls.list_changes != changes_so_far:
            self._by_client.discard(cache_key)


def _cache_key(key: ChildKey, client: Sender, services: Collection[str]) -> tuple[object, ...]:
    return (
        key,
        client.is_modern,
        hashlib.sha256(jsontext.encode_message(client.capabilities)).digest(),
        frozenset(services),
    )
