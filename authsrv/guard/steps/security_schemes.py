"""Each listed tool says whether it needs a sign-in, and which scopes, in `securitySchemes` (SEP-1488).

This is done where there are public tools, and for ChatGPT, which offers to sign in only for a tool that says so.
"""

from typing import Any

from authsrv.guard.call.reply import Reply
from authsrv.guard.call.request import Request
from authsrv.guard.http import chatgpt
from authsrv.guard.issuer.rule_follower import RulesUnavailableError
from authsrv.guard.steps.base import Step
from authsrv.protocol.mcp import anonymous
from authsrv.protocol.mcp.jsonrpc import SECURITY_SCHEMES, JsonObject, object_at
from authsrv.protocol.mcp.targets import Target


class SecuritySchemesStep(Step):
    reads_plain_results = False

    def on_reply(self, request: Request, reply: Reply) -> None:
        if "tools/list" not in request.methods:
            return
        if not request.options.permissions.public_tools and not chatgpt.is_caller(request):
            return
        for message in reply.messages:
            listed = message.result.get("tools")
            for tool in listed if isinstance(listed, list) else ():
                if isinstance(object_at(tool).get("name"), str):
                    self._describe(request, tool)

    def _describe(self, request: Request, tool: JsonObject) -> None:
        permissions = request.options.permissions
        needed = [*permissions.base_scopes, *permissions.scopes_for_tool(tool["name"]), *_declared_scopes(tool)]
        schemes: list[JsonObject] = [{"type": "oauth2", "scopes": list(dict.fromkeys(needed))}]
        if tool["name"] in permissions.public_tools and self._needs_no_token(request, Target("tool", tool["name"])):
            schemes.insert(0, {"type": "noauth"})
        tool[SECURITY_SCHEMES] = schemes
        # SDKs drop members that they do not know, and keep `_meta`.
        tool["_meta"] = object_at(tool, "_meta") | {SECURITY_SCHEMES: schemes}

    def _needs_no_token(self, request: Request, tool: Target) -> bool:
        tool_rules = self.link.tool_rules
        if not self.link.admits_anonymous:
            return False
        if not tool_rules.restricts(anonymous.ASKER):
            return True
        has_accepted = tool_rules.has_accepted(tool, request.token_state.viewer)
        try:
            return tool_rules.anonymous_judge().may_ever_call(tool, has_accepted)
        except RulesUnavailableError:
            return False


def _declared_scopes(tool: JsonObject) -> list[str]:
    """A server may check scopes of its own in the tool."""
    declared: Any = tool.get(SECURITY_SCHEMES) or object_at(tool, "_meta").get(SECURITY_SCHEMES)
    lists = [object_at(scheme).get("scopes") for scheme in declared] if isinstance(declared, list) else []
    return [scope for scopes in lists if isinstance(scopes, list) for scope in scopes if isinstance(scope, str)]
