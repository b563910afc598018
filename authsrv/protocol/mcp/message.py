"""One JSON-RPC message of MCP. This module has the only encoder of messages, and the only builders of replies."""

from typing import Any, Self

import msgspec

from authsrv.protocol import jsontext
from authsrv.protocol.mcp import jsonrpc
from authsrv.protocol.mcp.jsonrpc import JsonObject, RpcError, object_at
from authsrv.protocol.mcp.targets import Target


class Message(msgspec.Struct, eq=False):
    """A request, a notification or a response, from either side. Edit it in place, through `params` or `result`."""

    fields: JsonObject
    """The whole JSON object. A number that is not a plain integer is kept as it was written."""
    method: str | None
    """None in a response."""
    params: JsonObject
    """The object in `fields`. If the message has none, this is empty, and only `set_params` can add one."""
    is_modern: bool = False
    """It is from a client of MCP 2026-07-28 or later, and the replies to it take that revision's form."""

    @classmethod
    def of(cls, fields: JsonObject) -> Self:
        """For an object whose form nobody has checked. A client's messages come from `parsing.messages` instead."""
        method = fields.get("method")
        return cls(fields, method if isinstance(method, str) else None, object_at(fields, "params"))

    @classmethod
    def request(cls, request_id: object, method: str, params: JsonObject) -> Self:
        return cls.of({"jsonrpc": "2.0", "id": request_id, "method": method, "params": params})

    @classmethod
    def notification(cls, method: str, params: JsonObject | None = None) -> Self:
        return cls.of({"jsonrpc": "2.0", "method": method} | ({"params": params} if params else {}))

    @classmethod
    def response(cls, request_id: object, **result_or_error: Any) -> Self:
        return cls({"jsonrpc": "2.0", "id": request_id, **result_or_error}, None, {})

    @classmethod
    def error(cls, request_id: object, description: str, code: int = jsonrpc.INTERNAL_ERROR) -> Self:
        return cls.response(request_id, error={"code": code, "message": description})

    @classmethod
    def for_exception(cls, error: RpcError) -> Self:
        reply = cls.error(error.request_id, error.message, error.code)
        if error.data is not None:
            reply.fields["error"]["data"] = error.data
        return reply

    # What it says

    @property
    def id(self) -> str | int | None:
        """None also for an id of a type that MCP does not allow."""
        value = self.fields.get("id")
        return value if isinstance(value, str | int) else None

    @property
    def is_request(self) -> bool:
        """Notifications and responses are not requests, and get no reply."""
        return self.method is not None and "id" in self.fields

    @property
    def is_error(self) -> bool:
        """For a response. Some servers write `"error": null` beside a result."""
        return self.fields.get("error") is not None or "result" not in self.fields

    @property
    def result(self) -> JsonObject:
        """The object in `fields`, or else an empty one."""
        return object_at(self.fields, "result")

    @property
    def arguments(self) -> JsonObject:
        return object_at(self.params, "arguments")

    @property
    def meta(self) -> JsonObject:
        return object_at(self.params, "_meta")

    @property
    def asks_for_first_page(self) -> bool:
        """For the request of a list. An empty string is a cursor like any other."""
        return self.params.get("cursor") is None

    @property
    def is_last_page(self) -> bool:
        """For the response with a list."""
        return self.result.get("nextCursor") is None

    @property
    def target(self) -> Target | None:
        """What a client's message runs or reads. None for a list, a response, a notification and the like."""
        method = self.method
        if method == "tools/call":
            return Target("tool", self.params["name"])
        if method is None or (method.startswith("notifications/") and "id" not in self.fields):
            return None
        if method == "prompts/get":
            return Target("prompt", self.params["name"])
        if method in ("resources/read", "skills/get"):
            return Target("resource", self.params.get("uri", ""))
        if method == "resources/directory/read":  # With a slash, so that skill://name/* covers the folder itself.
            return Target("resource", self.params.get("uri", "").removesuffix("/") + "/")
        return None if method in jsonrpc.METHODS else Target("method", method)

    @property
    def referred_targets(self) -> list[Target]:
        """What a client's message completes the arguments of, or subscribes to. Either reveals some of its content."""
        if self.method == "resources/subscribe":
            return [Target("resource", self.params.get("uri", ""))]
        if self.method == "completion/complete":
            ref = self.params["ref"]
            is_prompt = ref.get("type") == "ref/prompt"
            return [Target("prompt", ref["name"]) if is_prompt else Target("resource", ref["uri"])]
        if self.method == "subscriptions/listen":
            uris = object_at(self.params, "notifications").get("resourceSubscriptions") or ()
            return [Target("resource", uri) for uri in uris]
        return []

    def set_params(self, params: JsonObject) -> None:
        self.fields["params"] = params
        self.params = params

    def encode(self) -> bytes:
        """Compact JSON in UTF-8, on one line."""
        return jsontext.encode_message(self.fields)

    # The replies to a request

    def result_reply(self, result: JsonObject) -> "Message":
        if self.is_modern:
            result = {"resultType": "complete"} | result
        return Message.response(self.id, result=result)

    def error_reply(self, description: str, code: int = jsonrpc.INTERNAL_ERROR) -> "Message":
        return Message.error(self.id, description, code)

    def failure_reply(self, description: str, code: int = jsonrpc.INTERNAL_ERROR) -> "Message":
        """A tool's error result where that is possible, since clients show it to the model. Else a JSON-RPC error."""
        wants_legacy_task = self.params.get("task") is not None and not self.is_modern  # It can read no other result.
        if self.method != "tools/call" or wants_legacy_task:
            return self.error_reply(description, code)
        return self.result_reply({"content": [{"type": "text", "text": description}], "isError": True})

    def url_elicitation_reply(self, key: str, link_id: str, url: str, prompt: str, description: str) -> "Message":
        """Ask the client to open a page (SEP-1036). A modern client's answer comes back under `key`."""
        params = {"mode": "url", "url": url, "message": prompt}
        if self.is_modern:
            # With no requestState: MCP's SDKs refuse one that they did not make, and we need none.
            requests = {key: {"method": "elicitation/create", "params": params}}
            return self.result_reply({"resultType": "input_required", "inputRequests": requests})
        reply = self.error_reply(description, jsonrpc.URL_ELICITATION_REQUIRED)
        reply.fields["error"]["data"] = {"elicitations": [params | {"elicitationId": link_id}]}
        return reply


def join(encoded_messages: list[bytes], *, is_batch: bool) -> bytes:
    """The JSON body that holds these messages."""
    return b"[%s]" % b",".join(encoded_messages) if is_batch else encoded_messages[0]
