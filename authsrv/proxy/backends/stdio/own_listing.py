"""Asking a command what it offers as authsrv itself, in processes that end afterwards."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Self

from authsrv import user_folders
from authsrv.guard.context import Caller
from authsrv.guard.issuer.link import IssuerLink
from authsrv.outbound.tool_listing import ListingError
from authsrv.protocol import secret
from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import JsonObject
from authsrv.proxy import eras
from authsrv.proxy.backends.base import AUTHSRV_ITSELF
from authsrv.proxy.backends.stdio import offers
from authsrv.proxy.backends.stdio.child import Child, Recipe
from authsrv.proxy.backends.stdio.children import ChildKey, Children
from authsrv.proxy.backends.stdio.offers import Offer, Preview
from authsrv.proxy.backends.stdio.revisions import Sender
from authsrv.proxy.confinement.confiner import Confiner
from authsrv.proxy.records import log

_EVERY_CAPABILITY: JsonObject = {
    "sampling": {"tools": {}},
    "elicitation": {"form": {}, "url": {}},
    "extensions": {eras.APPS_EXTENSION: {"mimeTypes": ["text/html;profile=mcp-app"]}, jsonrpc.TASKS_EXTENSION: {}},
}


class _CapableSender(Sender):
    """A client that can do everything, in whichever era the child turns out to speak."""

    def capabilities_for(self, *, modern_child: bool, is_shared: bool) -> JsonObject:
        return self.capabilities


class OwnProcesses:
    """Use it with `async with`, which deletes their folders at its end."""

    def __init__(self, recipe: Recipe, link: IssuerLink, users_children: Children, confiner: Confiner) -> None:
        # The organization gives them folders of their own, which no replica shares.
        self.viewer = AUTHSRV_ITSELF._replace(organization=secret.new_id())
        subject, client_id, organization = self.viewer
        claims = {"sub": subject, "username": "authsrv", "client_id": client_id, "org_id": organization}
        self._plain_client = Sender(Caller.from_claims(claims), eras.LEGACY[-1], "", {})
        self._recipe = recipe
        self._link = link
        self._confiner = confiner
        self._is_shared = recipe.command.is_shared
        # A shared command may not be able to run twice. Any other must not take the place of a user's process.
        self._children = users_children if self._is_shared else Children(1, 1)
        self._child: Child | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._child and self._child.report is None:  # No user has come to share it.
            self._child.retire()
        if not self._is_shared:
            await self._children.close()
            await asyncio.to_thread(self._delete_folders)

    def _delete_folders(self) -> None:
        folders = self._recipe.command.launch_for(self._plain_client.caller, {}).folders
        try:
            folders.delete()
            user_folders.delete_abandoned_trials(folders.data_dir, folders.server)
        except (InputError, OSError) as error:  # The tools that were learned are good all the same.
            log.warning("%s: a trial run's files are left: %s", self._link.options.resource, error)

    async def list_tools(self) -> list[Any]:
        """Raises ListingError."""
        async with self._child_for(self._plain_client) as child:
            return await offers.read_list(child, "tools/list", {})

    async def preview(self) -> Preview | None:
        """What a user's first process would offer. None if that cannot be learned, or if it differs by user."""
        try:
            async with self._child_for(self._plain_client) as child:
                plain = await offers.read(child, {}, self.viewer)
            preview = Preview(plain, plain, False) if self._is_shared else await self._try_capabilities(child, plain)
        except ListingError:
            return None
        return None if plain.mentions(self.viewer.subject) else preview

    async def _try_capabilities(self, first_child: Child, plain: Offer) -> Preview:
        """A second process shows whether the command is modern too, and whether it offers more to some clients."""
        first_child.retire()
        async with self._child_for(
            _CapableSender(self._plain_client.caller, eras.MODERN, "", _EVERY_CAPABILITY)
        ) as child:
            capable = await offers.read(child, _EVERY_CAPABILITY, self.viewer)
            for_modern = await offers.read(child, {}, self.viewer) if capable.server.is_modern else plain
        return Preview(plain, for_modern, varies_by_capabilities=capable != for_modern)

    @asynccontextmanager
    async def _child_for(self, client: Sender) -> AsyncIterator[Child]:
        seconds = self._recipe.start_within
        key = ChildKey.of(self._link.options.resource, client, is_shared=self._is_shared)
        try:
            self._child = child = self._children.get_or_start(key, self._recipe, self._confiner, client)
            child.access.follow(self._link)
            with child.in_use():
                await child.wait_for_start(seconds + 1)
                async with asyncio.timeout(seconds):
                    yield child
        except TimeoutError:
            raise ListingError(f"did not list its tools within {seconds} seconds") from None
        except Refusal as failure:
            status = 401 if self._recipe.command.services else 0  # Many exit without a credential.
            printed = f" ({failure.detail})" if failure.detail and not self._is_shared else ""  # It is no user's.
            why = f"did not start. {failure.description}{printed} {failure.remedy}"
            raise ListingError(why.rstrip(". "), status) from None
