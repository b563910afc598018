"""Serving one SCIM request: the library works it out on a snapshot, and then we write what it changes."""

import asyncio
import re
from dataclasses import replace
from typing import Any

from scim2_models import Context, PatchOp, Resource, ResourceType, ResponseParameters, SCIMException
from scim2_server.conditions import Conditions
from scim2_server.errors import MethodNotAllowedException
from scim2_server.handler import ScimHandler
from scim2_server.requests import ScimRequest
from scim2_server.responses import ScimResponse
from scim2_server.service import ScimService
from sqlalchemy.orm import Session

from authsrv.protocol import text
from authsrv.protocol.errors import InputError, Refusal
from authsrv.server.access.change import changing
from authsrv.server.core.db.locks import hold_off_other_admins
from authsrv.server.core.instance import Instance
from authsrv.server.federation import given_access
from authsrv.server.federation.scim import essentials, group_patches, schemas, search, tokens, users
from authsrv.server.federation.scim.storage import Storage, Write, returns_members

_MAX_TRIES = 5
_USUAL_REMEDY = "Correct the value or the attribute mapping at the provider."
_ESSENTIALS_APPLIED = "The deactivation, or the change of members, was applied all the same."
_SOME_APPLIED = "Some changes of members were applied all the same, and some were not. Push the group again."
# The library says only "invalid syntax at column 7".
_WHAT_IS_INVALID = {"invalidFilter": "The filter cannot be used: ", "invalidPath": "A path cannot be used: "}


class _Service(ScimService):
    def patch_response(
        self, base_url: str, resource: Resource[Any], response_parameters: ResponseParameters[Any]
    ) -> ScimResponse:
        """The documents of Entra and Okta show the user in the reply. For a group, they allow no content."""
        if isinstance(resource, schemas.GroupResource):
            return super().patch_response(base_url, resource, response_parameters)
        published = self.publish(base_url, resource)
        return self.resource_response(published, Context.RESOURCE_REPLACEMENT_RESPONSE, response_parameters)


_SERVICE = _Service(schemas.DESCRIPTION)


class _Handler(ScimHandler):
    storage: Storage

    def __init__(self, storage: Storage, request: ScimRequest) -> None:
        super().__init__(_SERVICE, storage)
        self.request = request

    def search(self, request: ScimRequest) -> ScimResponse:
        if search.asks_for_manager(request.query.get("filter")):
            request = replace(request, query={"filter": 'id eq ""'})
        return super().search(request)

    def replace_resource(
        self, resource_type: ResourceType, current: Resource[Any], replacement: Resource[Any], conditions: Conditions
    ) -> Resource[Any]:
        replacement.external_id = replacement.external_id or current.external_id  # Okta's PUT may leave it out.
        return super().replace_resource(resource_type, current, replacement, conditions)

    def patch_resource(
        self, resource_type: ResourceType, resource_id: str, patch_op: "PatchOp[Any]", conditions: Conditions
    ) -> Resource[Any]:
        if resource_type.name == "User":
            return super().patch_resource(resource_type, resource_id, patch_op, conditions)
        asked = self.service.read_response_parameters(resource_type, self.request.query)
        has_body = bool(asked.attributes or asked.excluded_attributes)
        return_members = has_body and returns_members(asked)
        return group_patches.apply(self.storage, resource_id, patch_op, return_members=return_members)


async def serve(instance: Instance, unverified_token: str, request: ScimRequest) -> ScimResponse:
    """Return the response, or raise a Refusal. After that, only what takes access away may have been applied."""
    database = instance.database
    summary = text.clean(f"{request.method} {request.path}", 120)
    try:
        return await _carry_out(instance, unverified_token, request, summary)
    except (SCIMException, InputError) as error:
        refusal = _as_refusal(error)
    if refusal.status == 404 and request.method == "GET":  # Entra tests its connection by reading a made-up id.
        refusal.reason = ""
        await database.write(_commit, unverified_token, summary, None)
    else:
        if what_was_applied := await _apply_essentials(instance, unverified_token, request, summary):
            refusal.remedy = f"{refusal.remedy} {what_was_applied}"
        elif user_id := _may_have_deactivated(request):
            await database.write(_note_refused_deactivation, unverified_token, user_id)
        await database.write(tokens.note_failure, unverified_token, summary, refusal)
    raise refusal


async def _apply_essentials(instance: Instance, unverified_token: str, request: ScimRequest, summary: str) -> str:
    """Apply them together, or else in halves, until the bad ones stand alone. Say what was applied, if anything."""

    async def succeeds(operations: list[essentials.Operation]) -> bool:
        try:
            await _carry_out(instance, unverified_token, essentials.as_request(request, operations), summary)
        except (SCIMException, InputError):
            return False
        return True

    operations = await asyncio.to_thread(essentials.operations_of, request)
    batches = [operations] if operations else []
    applied = 0
    failures = 0
    while batches and failures < essentials.MAX_FAILED_TRIES:
        batch = batches.pop()
        if await succeeds(batch):
            applied += len(batch)
            continue
        failures += 1
        if half := len(batch) // 2:
            batches += [batch[half:], batch[:half]]
    if not applied:
        return ""
    return _ESSENTIALS_APPLIED if applied == len(operations) else _SOME_APPLIED


def _may_have_deactivated(request: ScimRequest) -> str | None:
    """The id of the user whom a refused request may have been meant to deactivate. Its body may not even be JSON."""
    path = re.fullmatch("/Users/([0-9a-f]+)/?", request.path, re.IGNORECASE)
    body = (request.body or b"").lower()
    return path[1] if path and b"active" in body and b"false" in body else None


def _note_refused_deactivation(db: Session, unverified_token: str, user_id: str) -> None:
    users.note_refused_deactivation(db, tokens.require(db, unverified_token).provider, user_id)


async def _carry_out(instance: Instance, unverified_token: str, request: ScimRequest, summary: str) -> ScimResponse:
    for _ in range(_MAX_TRIES):
        response, storage = await instance.database.read(_work_out, unverified_token, request)
        try:
            await instance.database.write(_commit, unverified_token, summary, storage.write)
        except users.ChangedMeanwhileError:
            continue
        return response
    raise Refusal(
        "temporarily_unavailable",
        "Other requests keep changing this user. Try again shortly.",
        reason="SCIM request refused",
        remedy="None. The provider will try again.",
        status=503,
        retry_after=1,
    )


def _work_out(db: Session, unverified_token: str, request: ScimRequest) -> tuple[ScimResponse, Storage]:
    storage = Storage(db, tokens.require(db, unverified_token).provider)
    essentials.require_few_operations(request)
    try:
        response = _Handler(storage, request).handle(request)
    except RecursionError:
        raise InputError("the request is nested too deeply") from None
    _list_no_members(request, response)
    return response, storage


def _list_no_members(request: ScimRequest, response: ScimResponse) -> None:
    """The library leaves out an empty list. Older releases of authentik then add nobody to the group."""
    query = {name.lower(): value.lower() for name, value in request.query.items()}
    is_asked_for = "members" in query.get("attributes", "members") and "members" not in query.get(
        "excludedattributes", ""
    )
    if is_asked_for and isinstance(response.body, dict) and not request.path.endswith(".search"):
        for resource in response.body.get("Resources", [response.body]):
            if schemas.GroupResource.__schema__ in resource.get("schemas", ()):
                resource.setdefault("members", [])


def _commit(db: Session, unverified_token: str, summary: str, write: Write | None) -> None:
    hold_off_other_admins(db)
    token = tokens.require(db, unverified_token)  # It may have been replaced meanwhile.
    tokens.note_success(db, token, summary)
    if write:
        with changing(db, given_access.actor(token.provider)) as change:
            write(change, token.provider)


def _as_refusal(error: SCIMException | InputError) -> Refusal:
    """The refusal's `error` is the `scimType`, or empty."""
    if isinstance(error, InputError):
        return Refusal("invalidValue", f"Refused: {error}.", reason="SCIM request refused", remedy=_USUAL_REMEDY)
    return Refusal(
        error.scim_type,
        _WHAT_IS_INVALID.get(error.scim_type, "") + text.clean(error.detail, 600),
        reason="SCIM request refused",
        remedy=error.context.get("remedy", _USUAL_REMEDY),
        status=error.status,
        headers={"allow": ", ".join(error.allowed)} if isinstance(error, MethodNotAllowedException) else {},
    )
