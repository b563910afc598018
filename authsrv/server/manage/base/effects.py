"""Telling an operator what an action did, or in a dry run would do, to those who are connected."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, computed_field
from sqlalchemy.orm import Session

from authsrv.protocol import text
from authsrv.protocol.mcp.tools import ToolClass
from authsrv.protocol.oauth.policy import Verdict
from authsrv.server.access import policy_diff, reconcile
from authsrv.server.clients import lookup
from authsrv.server.core.records.differences import Difference

MAX_VERDICTS_LISTED = 500


@dataclass(frozen=True)
class ShownVerdictChange:
    client_id: str
    name: str
    resource: str | None
    before: Verdict
    after: Verdict


@dataclass(frozen=True)
class UpstreamFindings:
    """What authsrv found at an upstream's URL."""

    upstream: str
    problem: Annotated[str, Field(description="Empty if it answers as an MCP server.")] = ""
    sign_in: Literal["none", "oauth", "key", "unknown"] = "unknown"
    tools: Annotated[dict[str, ToolClass] | None, Field(description="Null if it did not list them.")] = None

    def __str__(self) -> str:
        if self.problem:
            return f"{self.upstream} does not answer as an MCP server. {self.problem}"
        how = {"oauth": "has an OAuth of its own", "key": "takes a key"}.get(self.sign_in, "needs no sign-in")
        if self.tools is None:
            return f"{self.upstream} answers, and {how}. Its tools are learned once it lets someone in."
        return f"{self.upstream} answers, and {how}. It has {text.count(len(self.tools), 'tool')}."


@dataclass(frozen=True)
class Forecast:
    """What a change would have done to the calls in the log."""

    words: str
    has_effect: bool = False


@dataclass
class Effect:
    grants_ended: int = 0
    grants_narrowed: int = 0
    grants_renewed: Annotated[int, Field(description="They go on, but their current access tokens are revoked.")] = 0
    users_cut_off: int = 0
    verdicts_changed: int = 0
    clients: Annotated[list[ShownVerdictChange], Field(description="The first 500 verdicts that change.")] = field(
        default_factory=list
    )
    notes: list[str] = field(default_factory=list)

    @property
    def touches_grants(self) -> bool:
        return bool(self.grants_ended or self.grants_narrowed or self.grants_renewed)

    def __str__(self) -> str:
        said = "ends no grant"
        if self.grants_ended:
            said = f"ends {text.count(self.grants_ended, 'grant')}"
        if self.grants_ended and self.users_cut_off:  # A machine's grant has no user.
            said += f" of {text.count(self.users_cut_off, 'user')}"
        if self.grants_narrowed:
            said += f", and takes scopes from {text.count(self.grants_narrowed, 'grant')}"
        if self.grants_renewed:
            said += f", and revokes the current tokens of {text.count(self.grants_renewed, 'grant')}"
        return said


@dataclass
class Outcome:
    """What an action did or, in a dry run, would do."""

    doing: Annotated[str, Field(exclude=True)]
    effect: Effect = field(default_factory=Effect)
    id: str | None = None
    secrets: dict[str, str] = field(default_factory=dict)
    """Shown this once."""
    diff: Annotated[list[Difference], Field(description="Each thing that changes, with its fields.")] = field(
        default_factory=list
    )
    upstreams: Annotated[list[UpstreamFindings], Field(description="Each upstream that was looked at.")] = field(
        default_factory=list
    )
    dry_run: bool = False
    needs_confirming: Annotated[bool, Field(description="After a dry run: the action needs confirm=true.")] = False
    record: Annotated[dict[str, Any], Field(exclude=True)] = field(default_factory=dict)
    """What the command line prints of the thing."""
    advice: Annotated[str, Field(exclude=True)] = ""
    """What the command line prints after that."""
    next_step: Annotated[str, Field(exclude=True)] = ""
    """What the console and the command line both say beside the secrets."""
    headlines: Annotated[list[str], Field(exclude=True)] = field(default_factory=list)
    """Those of the notes that a preview leads with."""
    alternative: Annotated[str, Field(exclude=True)] = ""
    """The path of an action, with the same input, that the preview offers instead."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def changes(self) -> list[str]:
        """`diff` as a line for each thing."""
        return [str(difference) for difference in self.diff]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def summary(self) -> str:
        return f"{self.doing} {self.effect}."


def _each_pair(changes: list[policy_diff.VerdictChange]) -> Iterator[tuple[policy_diff.VerdictChange, str | None]]:
    """Each change, once for each of its resources' URLs."""
    for change in changes:
        if not change.resources:
            yield change, None
        for resource in change.resources:
            yield change, resource.url


def effect_of(db: Session, result: reconcile.Reconciliation, notes: list[str]) -> Effect:
    listed = list(itertools.islice(_each_pair(result.verdict_changes), MAX_VERDICTS_LISTED))
    names = lookup.names(db, [change.client_id for change, _ in listed])
    return Effect(
        grants_ended=len(result.plan.ended),
        grants_narrowed=len(result.plan.narrowed),
        grants_renewed=len(result.plan.renewed),
        users_cut_off=len(result.plan.users_cut_off),
        verdicts_changed=sum(len(change.resources) or 1 for change in result.verdict_changes),
        clients=[
            ShownVerdictChange(change.client_id, names.get(change.client_id, ""), url, change.before, change.after)
            for change, url in listed
        ],
        notes=notes,
    )
