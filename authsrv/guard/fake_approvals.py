"""The approvals of a FakeIssuer. The test plays whoever decides, so approver groups and passkeys do not count."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from authsrv.protocol import secret
from authsrv.protocol.mcp import approvals
from authsrv.protocol.mcp.approvals import ApprovalAnswer, ApprovalQuestion
from authsrv.protocol.oauth import jwt


@dataclass
class FakeApproval:
    username: str | None
    tool: str
    arguments: dict[str, Any]
    url: str
    id: str
    binding: tuple[object, ...] = field(repr=False)
    state: Literal["waiting", "allowed", "denied", "used"] = "waiting"
    step: int = 0


class FakeApprovals:
    def __init__(self, issuer: str) -> None:
        self._issuer = issuer
        self._approvals: list[FakeApproval] = []

    @property
    def waiting(self) -> list[FakeApproval]:
        return [approval for approval in self._approvals if approval.state == "waiting"]

    def decide(self, link: str | None, state: Literal["allowed", "denied"]) -> None:
        meant = [approval for approval in self.waiting if link is None or approval.url in link]
        if not meant:
            raise LookupError("no such call is waiting for an approval")
        if len(meant) > 1:
            raise LookupError(f"{len(meant)} calls are waiting for an approval; give the link of one")
        meant[0].state = state

    def answer(self, question: ApprovalQuestion) -> ApprovalAnswer:
        claims = jwt.parse(question.token).unverified_claims
        parties = (claims["sub"], claims["client_id"], claims.get("org_id"))
        binding = (*parties, question.tool, approvals.canonical(question.arguments))
        same = [approval for approval in self._approvals if approval.binding == binding]
        if continuation := question.continuation:
            for approval in same:
                if approval.id == continuation.approval_id and approval.step == continuation.step:
                    return _spend(approval)
            return ApprovalAnswer("refused", why="Its requestState has been used, or is for another call.")

        if same and same[-1].state == "allowed":
            return _spend(same[-1])
        if same and same[-1].state == "denied":
            return ApprovalAnswer("denied", same[-1].id)
        if same and same[-1].state == "waiting":
            return ApprovalAnswer("waiting", same[-1].id, same[-1].url)
        approval_id = secret.new_id()
        url = f"{self._issuer}/approvals/{approval_id}"
        arguments = json.loads(question.arguments)
        self._approvals.append(
            FakeApproval(claims.get("username"), question.tool, arguments, url, approval_id, binding)
        )
        return ApprovalAnswer("waiting", approval_id, url, is_new=True)


def _spend(approval: FakeApproval) -> ApprovalAnswer:
    approval.state = "used"
    approval.step += 1
    return ApprovalAnswer("run", approval.id, step=approval.step)
