"""Scopes: a request needs those that the options name for it, and lists can hide what the caller lacks them for."""

from collections.abc import Mapping

from authsrv.guard import refusals
from authsrv.guard.call.reply import KIND_OF_LIST, Reply, name_of_entry
from authsrv.guard.call.request import Request
from authsrv.guard.http import chatgpt
from authsrv.guard.permissions import UnlistedError
from authsrv.guard.steps.base import Step
from authsrv.protocol.mcp.targets import TargetKind
from authsrv.protocol.oauth import scopes


class ScopesStep(Step):
    reads_plain_results = False

    def on_request(self, request: Request) -> None:
        """Require the base scopes, and those of every message in a batch."""
        if request.is_anonymous:  # The edge has let in only what needs none.
            return
        permissions = request.options.permissions
        needed = list(permissions.base_scopes)
        try:
            for message in request.messages:
                needed += permissions.needed(message)
        except UnlistedError as error:
            raise refusals.unlisted(request.caller, str(error)) from None
        if request.token.scopes.issuperset(needed):
            return
        # A legacy client asks for just what the challenge names, and would lose the scopes that it holds.
        adds_held_scopes = request.is_modern and not chatgpt.is_caller(request)
        keep = [] if adds_held_scopes else scopes.split(request.caller.claims.get("scope"))
        raise refusals.missing_scope(request.caller, needed, keep)

    def on_reply(self, request: Request, reply: Reply) -> None:
        options = request.options
        if options.filter_lists and reply.may_have_list:
            _filter_lists(request, reply, KIND_OF_LIST)
        elif options.permissions.limits_resources and reply.mentions(b'"skills"'):
            # An entry of skills/list holds all that skills/get would give, so this list is always filtered.
            _filter_lists(request, reply, {"skills": "resource"})


def _filter_lists(request: Request, reply: Reply, kind_of_list: Mapping[str, TargetKind]) -> None:
    may_use = request.options.permissions.may_use
    held = request.token.scopes
    for message in reply.messages:
        result = message.result
        for key, kind in kind_of_list.items():
            if isinstance(result.get(key), list):
                result[key] = [entry for entry in result[key] if may_use(kind, name_of_entry(kind, entry), held)]
                result["cacheScope"] = "private"  # Else a shared cache may give this list to another caller.
