"""Listing a command's tools as authsrv itself, in a process that ends afterwards."""

import asyncio
from typing import Any

from authsrv.guard.context import Caller
from authsrv.guard.issuer.link import IssuerLink
from authsrv.outbound import tool_listing
from authsrv.outbound.tool_listing import ListingError
from authsrv.protocol import secret
from authsrv.protocol.errors import Refusal
from authsrv.protocol.mcp.tools import Viewer
from authsrv.proxy.backends.base import AUTHSRV_ITSELF
from authsrv.proxy.backends.stdio import revisions
from authsrv.proxy.backends.stdio.child import Child, Recipe
from authsrv.proxy.backends.stdio.children import ChildKey, Children
from authsrv.proxy.backends.stdio.revisions import Sender
from authsrv.proxy.confinement.confiner import Confiner


async def list_tools(
    recipe: Recipe, link: IssuerLink, users_children: Children, confiner: Confiner
) -> tuple[Viewer, list[Any]]:
    """Raises ListingError."""
    # The organization gives it folders of its own, which no replica shares, and which can be deleted afterwards.
    viewer = AUTHSRV_ITSELF._replace(organization=secret.new_id())
    claims = {
        "sub": viewer.subject,
        "username": "authsrv",
        "client_id": viewer.client_id,
        "org_id": viewer.organization,
    }
    client = Sender(Caller.from_claims(claims), revisions.LEGACY[-1], "", {})
    is_shared = recipe.command.is_shared
    key = ChildKey.of(link.options.resource, client, is_shared=is_shared)
    # A shared command may not be able to run twice. Any other must not take the place of a user's process.
    children = users_children if is_shared else Children(1, 1)
    try:
        return viewer, await _ask(children.get_or_start(key, recipe, confiner, client), link)
    except Refusal as failure:
        status = 401 if recipe.command.services else 0  # Many exit without a credential.
        raise ListingError(f"did not start. {failure.description} {failure.remedy}".rstrip(". "), status) from None
    finally:
        if not is_shared:
            await children.close()
            await asyncio.to_thread(recipe.command.launch_for(client.caller, {}).folders.delete)


async def _ask(child: Child, link: IssuerLink) -> list[Any]:
    seconds = child.recipe.start_within
    child.access.follow(link)
    try:
        with child.in_use():
            await child.wait_for_start(seconds + 1)
            server, _ = child.opened()
            meta = {"_meta": revisions.envelope({})} if server.is_modern else {}
            async with asyncio.timeout(seconds):
                return await tool_listing.all_pages(lambda params: child.ask("tools/list", params | meta))
    except TimeoutError:
        raise ListingError(f"did not list its tools within {seconds} seconds") from None
    finally:
        if child.report is None:  # No user has come to share it.
            child.retire()
