"""Reading the server's lists of tools, before any step has hidden an entry.

authsrv learns the tools and their definitions from them, and the names in the `tools` option are checked against them.
"""

from authsrv.guard.call.reply import Reply, name_of_entry
from authsrv.guard.call.request import Request
from authsrv.guard.issuer.link import IssuerLink
from authsrv.guard.log import log
from authsrv.guard.steps.base import Step
from authsrv.protocol import text
from authsrv.protocol.mcp.message import Message

_HIDDEN_FROM_STRANGERS = (
    "A tool is hidden from callers without a token, since its definition is not the accepted one. It comes up for "
    "review when a signed-in user lists the tools."
)


class ToolListsStep(Step):
    reads_plain_results = False

    def __init__(self, link: IssuerLink) -> None:
        super().__init__(link)
        self._checked_names: tuple[str, ...] = ()
        self._has_hidden_any = False

    def on_reply(self, request: Request, reply: Reply) -> None:
        if "tools/list" in request.methods and request.options.permissions.tool_names != self._checked_names:
            self._warn_of_unknown_names(request, reply)
        if self.link.tool_rules.accepts_reports and ("tools/list" in request.methods or reply.mentions(b'"tools"')):
            for message in reply.messages:
                if isinstance(message.result.get("tools"), list):
                    self._observe(request, message)

    def _observe(self, request: Request, page: Message) -> None:
        """Nothing is learned from another method's result of the same shape, but the pins still hold.

        Nor is anything learned from a stranger's list, since a server may tell strangers less than it tells users.
        """
        tool_rules = self.link.tool_rules
        viewer = request.token_state.viewer
        listed = page.result["tools"]
        is_list = "tools/list" in request.methods or request.is_get
        if is_list and not request.repeats_earlier_list and not request.is_anonymous:
            is_first_page = all(message.asks_for_first_page for message in request.messages)
            tool_rules.observe(listed, viewer, is_first_page=is_first_page, is_last_page=page.is_last_page)
        elif tool_rules.reviews_changes:
            page.result["tools"] = [tool for tool in listed if tool_rules.is_as_pinned(tool, viewer)]
            if request.is_anonymous and len(page.result["tools"]) < len(listed) and not self._has_hidden_any:
                self._has_hidden_any = True
                log.warning(_HIDDEN_FROM_STRANGERS)

    def _warn_of_unknown_names(self, request: Request, reply: Reply) -> None:
        """A misspelt name in tools= would otherwise leave the real tool without its scope, unnoticed."""
        for page in reply.messages:
            is_whole_list = request.messages[0].asks_for_first_page and page.is_last_page
            if not is_whole_list or not isinstance(page.result.get("tools"), list):
                continue
            self._checked_names = request.options.permissions.tool_names
            names = (name_of_entry("tool", tool) for tool in page.result["tools"])
            listed = [name for name in names if isinstance(name, str)]
            for name in self._checked_names:
                if name not in listed:
                    hint = text.did_you_mean(name, listed)
                    option = "public_tools" if name in request.options.permissions.public_tools else "tools"
                    log.warning("%s= names %r, which the server does not list.%s", option, name, hint)
            return
