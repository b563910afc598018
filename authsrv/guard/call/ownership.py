"""Sessions, events and tasks belong to the user and client that made them.

Each id leaves with a seal, a MAC over the id and its owner, and is let back in only with that owner's token. The seal
holds all that is needed, so any worker with the same key can check it. A sealed id is `<id>.<key id><tag>`.
"""

import math
import secrets
from functools import cached_property

from authsrv import clock
from authsrv.guard.context import Caller
from authsrv.guard.log import log
from authsrv.guard.shares import SharedCache
from authsrv.protocol import secret
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import JsonObject, RpcError, object_at
from authsrv.protocol.mcp.message import Message

MAX_KNOWN_TASKS = 100_000
TASK_KNOWN_FOR = 7 * 86400
_KEY_ID_LENGTH = 4
_TAG_LENGTH = 22


class Seals:
    """The key that a guard seals with, and what it knows of who owns which task."""

    def __init__(self, seal_key: str | bytes | None, resource_secret: str | None, resource: str) -> None:
        root_key = seal_key or resource_secret or secrets.token_bytes(32)
        if isinstance(root_key, str):
            root_key = root_key.encode()
        self.key = secret.mac(root_key, "seal", resource).encode()
        self.key_id = secret.mac(self.key, "key id")[:_KEY_ID_LENGTH]
        # The server's task lists and notifications name tasks with no seal; only this can say whose they are.
        self.task_owners: SharedCache[str, bytes] = SharedCache(MAX_KNOWN_TASKS, TASK_KNOWN_FOR)
        self._warned_at = -math.inf

    def warn_of_foreign_key(self) -> None:
        if clock.ticks() - self._warned_at > 60:
            self._warned_at = clock.ticks()
            log.warning(
                "A session, event or task id was sealed under another key: by another worker, or before a restart. "
                "Give every worker the same seal_key= or secret= (for the proxy, AUTHSRV_SEAL_KEY)."
            )


class Owner:
    """One user with one client. Both count: all users of a document client share its id, and a user has many.

    A user who has connected one client for two organizations is two owners.
    """

    def __init__(self, seals: Seals, caller: Caller) -> None:
        self._seals = seals
        self._subject = caller.subject
        self._identity = [caller.claims["iss"], caller.subject, caller.client_id]
        if caller.organization:
            self._identity.append(caller.organization)
        # The session id that last passed, which saves a MAC on each of its further requests.
        self._last_plain_session = b""
        self._last_sealed_session = b""

    @cached_property
    def _key(self) -> bytes:
        return secret.mac(self._seals.key, *self._identity).encode()

    @cached_property
    def digest(self) -> str:
        return secret.mac(self._key, "owner")

    def _seal(self, kind: str, plain: str) -> str:
        tag = secret.mac(self._key, kind, plain)[:_TAG_LENGTH]
        return f"{plain}.{self._seals.key_id}{tag}"

    def _unseal(self, kind: str, sealed: str) -> str | None:
        """The plain id, or None if the seal is not this owner's."""
        plain, _, seal = sealed.rpartition(".")
        if secret.same(sealed, self._seal(kind, plain)):
            return plain
        if len(seal) == _KEY_ID_LENGTH + _TAG_LENGTH and not seal.startswith(self._seals.key_id):
            self._seals.warn_of_foreign_key()
        return None

    # Session and event ids, which travel in headers

    def seal_session_id(self, plain: bytes) -> bytes:
        if plain == self._last_plain_session:
            return self._last_sealed_session
        return self._seal_header("session", plain)

    def unseal_session_id(self, sealed: bytes) -> bytes:
        # This need not take constant time: it compares only with an id that this owner has sent before.
        if sealed != self._last_sealed_session:
            self._last_plain_session = self._unseal_header("session", sealed)
            self._last_sealed_session = sealed
        return self._last_plain_session

    def seal_event_id(self, plain: bytes) -> bytes:
        return self._seal_header("event", plain)

    def unseal_event_id(self, sealed: bytes) -> bytes:
        return self._unseal_header("event", sealed)

    def _seal_header(self, kind: str, plain: bytes) -> bytes:
        return self._seal(kind, plain.decode("latin-1")).encode("latin-1")

    def _unseal_header(self, kind: str, sealed: bytes) -> bytes:
        plain = self._unseal(kind, sealed.decode("latin-1"))
        if plain is None:
            raise not_found(kind)
        return plain.encode("latin-1")

    # The `requestState` of an approved call

    def seal_request_state(self, plain: str) -> str:
        return self._seal("request state", plain)

    def unseal_request_state(self, sealed: str) -> str | None:
        return self._unseal("request state", sealed)

    # Task ids, which travel in messages

    def unseal_tasks(self, message: Message) -> bool:
        """Unseal the task ids in a client's message, in place. Return True if it changed."""
        method = message.method or ""
        params = message.params
        subscription = object_at(params, "notifications")
        changed = False
        if method.startswith("tasks/") and isinstance(params.get("taskId"), str):
            params["taskId"] = self._unseal_task(message, params["taskId"])
            changed = True
        elif method == "subscriptions/listen" and subscription.get("taskIds"):
            subscription["taskIds"] = [self._unseal_task(message, sealed) for sealed in subscription["taskIds"]]
            changed = True
        related = related_task(message)
        # Any other id passes as it is: the client has tasks of its own too, whose ids were never ours to seal.
        if related and (self._belongs_to_another(related["taskId"]) or self._unseal("task", related["taskId"])):
            related["taskId"] = self._unseal_task(message, related["taskId"])
            changed = True
        return changed

    def _unseal_task(self, message: Message, sealed: str) -> str:
        plain = self._unseal("task", sealed)
        if plain is None:
            raise RpcError(jsonrpc.INVALID_PARAMS, "The task was not found.", 200, message.id)
        self._seals.task_owners.put(self._subject, plain, self._key)
        return plain

    def seal_tasks(self, message: Message) -> bool:
        """Seal the task ids in the server's message, in place.

        Return False if it is a notification about another owner's task, which must not be sent.
        """
        result = message.result
        created = created_task(result)
        if created and self._known_owner(created["taskId"]) is None:
            self._seals.task_owners.put(self._subject, created["taskId"], self._key)
        if isinstance(result.get("tasks"), list):
            result["tasks"] = [task for task in result["tasks"] if self._owns(object_at(task).get("taskId"))]
        for holder in task_id_holders(message):
            task_id = object_at(holder).get("taskId")
            # Only a known owner gets a seal: a server that echoes or broadcasts an id must not hand the task over.
            if self._owns(task_id) or (created and holder is created):
                holder["taskId"] = self._seal("task", holder["taskId"])
            elif self._belongs_to_another(task_id) and "id" not in message.fields:
                return False
        subscription = object_at(message.params, "notifications")
        if isinstance(subscription.get("taskIds"), list):
            owned = [task_id for task_id in subscription["taskIds"] if self._owns(task_id)]
            subscription["taskIds"] = [self._seal("task", task_id) for task_id in owned]
        return True

    def _known_owner(self, task_id: object) -> bytes | None:
        return self._seals.task_owners.get(task_id) if isinstance(task_id, str) else None

    def _owns(self, task_id: object) -> bool:
        return self._known_owner(task_id) == self._key

    def _belongs_to_another(self, task_id: object) -> bool:
        """False for a task that this process does not know."""
        return self._known_owner(task_id) not in (None, self._key)


def not_found(kind: str) -> RpcError:
    """404 is what makes a client start a new session."""
    return RpcError(jsonrpc.INVALID_REQUEST, f"The {kind} was not found.", status=404)


def created_task(result: JsonObject) -> JsonObject:
    """The task that this result creates, or else an empty object."""
    task = object_at(result, "task")  # MCP 2025-11-25
    if not task and result.get("resultType") == "task":  # The tasks extension of MCP 2026-07-28
        task = result
    return task if isinstance(task.get("taskId"), str) else {}


def task_id_holders(message: Message) -> list[JsonObject]:
    """Each object in the server's message that may have a `taskId`."""
    result = message.result
    holders = [result, object_at(result, "task")]
    if str(message.method).startswith("notifications/tasks"):
        holders.append(message.params)
    holders.append(related_task(message))
    if isinstance(result.get("tasks"), list):
        holders.extend(result["tasks"])
    return holders


def related_task(message: Message) -> JsonObject:
    """The related-task object in the message's `_meta`, or else an empty one."""
    holder = message.params or message.result
    related = object_at(holder, "_meta", jsonrpc.RELATED_TASK)
    return related if isinstance(related.get("taskId"), str) else {}
