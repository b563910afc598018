"""The later steps of an approved call of MCP 2026-07-28 (SEP-2322).

A client can write any `requestState`, so the app's own proves nothing. When the app answers an approved call with
`input_required`, the guard wraps the app's state in a sealed one that names the approval and the step. authsrv lets
each step through once, and only for the same tool and arguments.
"""

import json

from authsrv.guard.call.ownership import Owner
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp.approvals import Continuation
from authsrv.protocol.mcp.jsonrpc import Message


def wrap(result: Message, owner: Owner, next_step: Continuation) -> None:
    """Edit the app's result in place."""
    apps_state = result.get("requestState")
    if result.get("resultType") == "input_required" and isinstance(apps_state, str | None):
        plain = json.dumps([next_step.approval_id, next_step.step, apps_state])
        result["requestState"] = owner.seal_request_state(plain)


def unwrap(params: Message, owner: Owner) -> Continuation | None:
    """Give the call's parameters the app's own state back. Return None for a first step, or raise InputError."""
    sealed = params.pop("requestState", None)
    if sealed is None:
        params.pop("inputResponses", None)  # Nobody has asked for them, and the approver is not shown them.
        return None
    plain = owner.unseal_request_state(sealed) if isinstance(sealed, str) and sealed.isascii() else None
    if plain is None:
        raise InputError("its requestState does not come from an approved call. Send it again without that")
    approval_id, step, apps_state = json.loads(plain)
    if apps_state is not None:
        params["requestState"] = apps_state
    return Continuation(approval_id, step)
