"""The tools that guards have seen: their classes, their pinned definitions, and who may call them."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field
from pydantic.dataclasses import dataclass
from sqlalchemy import select
from sqlalchemy.orm import Session, joinedload

from authsrv.protocol import jsontext, secret, text
from authsrv.protocol.errors import InputError, NotFoundError
from authsrv.protocol.mcp import tool_rules, tools
from authsrv.protocol.mcp.judge import Judge
from authsrv.protocol.mcp.targets import Target
from authsrv.protocol.mcp.tool_rules import ApprovalTerms, Asker, Decision, ToolRule
from authsrv.protocol.mcp.tools import ToolClass
from authsrv.server import resources
from authsrv.server.accounts import users
from authsrv.server.clients import lookup
from authsrv.server.core.db.models import Resource, Tool
from authsrv.server.core.records import differences
from authsrv.server.manage.base import inputs, listing
from authsrv.server.manage.base.effects import Outcome
from authsrv.server.manage.base.inputs import STRICT, Flag, ask, target
from authsrv.server.manage.base.kind import Kind
from authsrv.server.manage.base.listing import Listing, Moment, Page, Search, View, read_from
from authsrv.server.manage.base.operation import Operation
from authsrv.server.manage.servers import resources as resource_settings
from authsrv.server.manage.servers import tool_effects
from authsrv.server.tools import definitions, enforcement, rulebooks


@dataclass(frozen=True, config=STRICT)
class ByTool:
    url: Annotated[str, target("MCP server")]
    name: Annotated[str, target("Tool")]


@dataclass(frozen=True, config=STRICT)
class ToolAcceptance(ByTool):
    tool_class: Annotated[
        str | None,
        Field(
            title="Class",
            description="If none is given, a new tool gets the class of its hints, and any other keeps its own.",
            examples=list(tools.CLASSES),
        ),
        Flag("--class", metavar="read|write|destructive"),
    ] = None
    version: Annotated[
        str, target("Version of the definition"), Flag(help="From `tool show`: refuse if the tool has changed since.")
    ] = ""


@dataclass(frozen=True, config=STRICT)
class ToolsAcceptance:
    url: Annotated[str, target("MCP server")]
    names: Annotated[Sequence[str], ask("Tools"), Flag(help="Their names.")]
    version: Annotated[str, target("Version of the definitions"), Flag(omitted=True)] = ""


@dataclass(frozen=True, config=STRICT)
class NewToolClass(ByTool):
    tool_class: Annotated[
        str,
        Field(title="Class", examples=list(tools.CLASSES)),
        Flag(help="read, write or destructive.", metavar="CLASS"),
    ]


@dataclass(frozen=True, config=STRICT)
class NewToolDefault:
    url: Annotated[str, target("MCP server")]
    verdict: Annotated[
        str,
        Field(title="For calls that no rule matches", examples=list(tool_rules.VERDICTS)),
        Flag(help="allow, ask or deny."),
    ]


class ToolView(View):
    model_config = ConfigDict(serialize_by_alias=True)

    name: str
    tool_class: ToolClass = Field(serialization_alias="class")
    state: str = Field(description="new, changed or accepted.")
    held: bool = Field(description="It is hidden and refused until an admin accepts it.")
    hinted: ToolClass = Field(description="The class that its annotations claim.")
    changed_at: Moment
    resource: str = read_from("resource", "url")


class ToolDetail(ToolView):
    version: str = ""
    class_once_accepted: ToolClass = Field(exclude=True)
    has_changed: bool = False
    """There is an earlier definition, from which `lines` show the difference."""
    lines: list[definitions.Line] = Field(default_factory=list)


class ToolSearch(Search):
    url: str = Field("", max_length=600, description="Only the tools of this resource.")
    held: bool = Field(False, description="Only those that wait for review.")


def _search(db: Session, search: ToolSearch) -> Page[ToolView]:
    query = select(Tool).options(joinedload(Tool.resource)).where(*listing.containing(search, Tool.name))
    if search.url:
        query = query.where(Tool.resource_id == resources.require_typed(db, search.url).id)
    if search.held:
        query = query.where(Tool.held)
    return listing.page(db, ToolView, query, search, Tool.resource_id, Tool.name)


KIND = Kind(
    "tools",
    "The tools of each resource, and who may call them.",
    Listing(
        ToolView,
        _search,
        "No tools yet. A guard of release 0.2.0 or later that has the secret reports them when an app lists them.",
        ToolSearch,
    ),
)


def _version(digest: str) -> str:
    """In hexadecimal, since base64url could start with a dash, which a command would read as a flag."""
    return secret.decode(digest).hex()[:24]


def _require(db: Session, resource: Resource, typed: str) -> Tool:
    tool = db.get(Tool, (resource.id, typed.strip()))
    if tool is None:
        known = db.scalars(select(Tool.name).where(Tool.resource_id == resource.id))
        hint = text.did_you_mean(typed.strip(), known) or " A tool is learned when an app lists it."
        raise NotFoundError(f"no guard has seen a tool {text.clean(typed)!r} at {resource.url}.{hint}")
    return tool


def detail(db: Session, url: str, name: str) -> ToolDetail:
    tool = _require(db, resources.require_typed(db, url), name)
    found = ToolDetail.model_validate(tool)
    found.version = _version(tool.digest)
    found.has_changed = bool(tool.earlier_definition)
    found.lines = definitions.compare(tool.earlier_definition, tool.definition)
    return found


def _settings(tool: Tool) -> dict[str, object]:
    return {"class": tool.tool_class, "state": tool.state}


@KIND.action("accept", "Accept the tool", arguments=("url", "name"))
def accept(op: Operation, given: ToolAcceptance) -> Outcome:
    """Accept a tool as it is now, and confirm or set its class."""
    resource = resources.require_typed(op.db, given.url)
    tool_effects.watch(op, resource)
    tool = _require(op.db, resource, given.name)
    if given.version and given.version.strip() != _version(tool.digest):
        raise InputError(
            "that is not the tool's version now, so it may have changed again; read it again before you accept it"
        )
    chosen = inputs.require_choice("a class", given.tool_class, tools.CLASSES) if given.tool_class else None
    _accept(op, tool, chosen)
    return Outcome(f"Accepting {tool.name} with the class {tool.tool_class}", record=ToolView.record(tool))


def _accept(op: Operation, tool: Tool, chosen_class: ToolClass | None = None) -> None:
    before = _settings(tool)
    tool.tool_class = chosen_class or tool.class_once_accepted
    tool.confirmed = True
    tool.former_arguments = []
    rulebooks.store_known(tool, tools.accept(rulebooks.as_known(tool), tool.seen_by))
    difference = differences.between("tool", tool.name, before, _settings(tool))
    op.changed("tool.accept", tool.resource.url, difference, tool=tool.name, version=_version(tool.digest))


def version_of_all(some: Sequence[Tool]) -> str:
    return _version(secret.digest(" ".join(sorted(f"{secret.digest(tool.name)}:{tool.digest}" for tool in some))))


@KIND.action("accept-several", "Accept the tools", arguments=("url", "names"))
def _accept_several(op: Operation, given: ToolsAcceptance) -> Outcome:
    """Accept several tools as they are now."""
    resource = resources.require_typed(op.db, given.url)
    tool_effects.watch(op, resource)
    if not 0 < len(given.names) <= tools.MAX_TOOLS:
        raise InputError(f"name 1 to {tools.MAX_TOOLS:,} tools")
    named = [_require(op.db, resource, name) for name in dict.fromkeys(given.names)]
    if given.version and given.version.strip() != version_of_all(named):
        raise InputError("these are not the tools that were shown, or one has changed again; read the changes again")
    for tool in named:
        _accept(op, tool)
    return Outcome(f"Accepting {text.count(len(named), 'tool')}")


@KIND.action("class", "Set the tool's class", arguments=("url", "name", "tool_class"))
def _set_class(op: Operation, given: NewToolClass) -> Outcome:
    """Say whether a tool reads, writes or destroys. This does not accept a tool that waits for review."""
    resource = resources.require_typed(op.db, given.url)
    tool_effects.watch(op, resource)
    tool = _require(op.db, resource, given.name)
    before = _settings(tool)
    tool.tool_class = inputs.require_choice("a class", given.tool_class, tools.CLASSES)
    tool.has_chosen_class = True
    op.changed(
        "tool.class", resource.url, differences.between("tool", tool.name, before, _settings(tool)), tool=tool.name
    )
    if tool.held:
        op.notes.append("It stays held until you accept it.")
    return Outcome(f"Giving {tool.name} the class {tool.tool_class}", record=ToolView.record(tool))


@KIND.action("remove", "Forget the tool", arguments=("url", "name"))
def _remove(op: Operation, given: ByTool) -> Outcome:
    """Forget a tool that the server no longer has. If it is listed again, it is new."""
    resource = resources.require_typed(op.db, given.url)
    tool_effects.watch(op, resource)
    tool = _require(op.db, resource, given.name)
    op.changed(
        "tool.remove", resource.url, differences.between("tool", tool.name, _settings(tool), None), tool=tool.name
    )
    op.db.delete(tool)
    return Outcome(f"Forgetting {tool.name}")


@KIND.action("default", "Set the default for tool calls", arguments=("url", "verdict"), may_need_confirming=True)
def set_default(op: Operation, given: NewToolDefault) -> Outcome:
    """Set the verdict for the calls that no rule matches."""
    verdict = inputs.require_choice("the default", given.verdict, tool_rules.VERDICTS)
    resource_settings.change(op, given.url, tool_default=verdict)
    return Outcome(f"Making {verdict} the default for tool calls")


class TestedCall(BaseModel, extra="forbid"):
    """A misspelt parameter is refused, since the verdict would be for someone else."""

    url: str
    name: str
    user: str = Field("", description="Leave it out for a machine.")
    client: str = Field("", description="A client's id.")
    arguments: str = Field("", description="The call's arguments, as a JSON object.")
    organization: str = Field("", description="The id of the caller's organization.")


class ToolExplanation(BaseModel):
    """One verdict, as a guard would give it."""

    model_config = ConfigDict(serialize_by_alias=True)

    verdict: str
    why: str
    rule: str | None
    rule_id: str | None
    tool_class: ToolClass = Field(serialization_alias="class")
    per_minute: int | None
    per_day: int | None
    conditions: list[str] = Field(description="Those that caused a refusal or a question.")
    approval: str | None = Field(description="Who must approve it, and how.")
    also_matched: list[str]
    notes: list[str]


def _parse_arguments(typed: str) -> object:
    try:
        arguments = jsontext.loads(typed.encode(errors="replace") if typed.strip() else b"{}", exact=True)
    except InputError as error:
        raise InputError(f"the arguments cannot be read: {error}") from None
    if not isinstance(arguments, dict):
        raise InputError('the arguments must be a JSON object, such as {"path": "/a"}')
    return arguments


def explain(db: Session, call: TestedCall) -> ToolExplanation:
    """With no user, the caller is a machine, which is in no group."""
    resource = resources.require_typed(db, call.url)
    target = Target.parse(call.name.strip())
    caller = users.require(db, call.user) if call.user.strip() else None
    client_id = call.client.strip()
    groups = frozenset(caller.groups if caller else ())
    asker = Asker(groups, client_id, False, caller.id if caller else client_id, call.organization.strip())
    judge = Judge(rulebooks.load(db, resource))
    decision = judge.decide(target, asker, arguments=_parse_arguments(call.arguments))
    notes = []
    if not call.arguments.strip() and (judged := judge.judged_arguments(target, asker)):
        notes.append(f"The verdict depends on {', '.join(sorted(judged))}, and you gave no arguments (--arguments).")
    if target.kind == "tool" and target.name not in judge.rulebook.tools:
        hint = text.did_you_mean(target.name, judge.rulebook.tools)
        notes.append(f"No guard has seen this tool, so it counts as destructive.{hint}")
    if asker.client_id and (unknown := lookup.why_unknown(db, asker.client_id)):
        notes.append(unknown)
    if not asker.client_id and any(rule.clients for rule in judge.rulebook.rules):
        notes.append("Rules for certain clients count only if you name a client.")
    if decision.allowed:
        notes.append("The guard's scopes, and a user's choice of only tools that read, can still refuse it.")
    status = enforcement.status(resource)
    if status.state == "unconfirmed" or status.judges_only_tools:
        notes.append(status.advice)
    if resource.paused_at is not None:
        notes.append("The server is paused, so no call runs now.")
    return ToolExplanation(
        verdict=decision.verdict,
        why=_why(decision),
        rule=str(decision.rule) if decision.rule else None,
        rule_id=decision.rule.id if decision.rule else None,
        tool_class=judge.class_of(target),
        per_minute=decision.limits[0].per_minute if decision.limits else None,
        per_day=min((rule.per_day for rule in decision.limits if rule.per_day), default=None),
        conditions=list(map(str, decision.faults)),
        approval=_who_approves(decision.asks, is_machine=caller is None) if decision.asks else None,
        also_matched=[_as_matched(rule) for rule in judge.matching_rules(target, asker) if rule != decision.rule],
        notes=notes,
    )


def _who_approves(terms: ApprovalTerms, *, is_machine: bool) -> str:
    how = ", with a passkey" if terms.passkey else ""
    if terms.approver_groups:
        return f"{terms.approvers}, other than the caller{how}"
    return "nobody, since a machine's call needs an approver group" if is_machine else f"the calling user{how}"


def _as_matched(rule: ToolRule) -> str:
    return f"{rule} (by its pattern; it applies only as its conditions say)" if rule.has_conditions else str(rule)


def _why(decision: Decision) -> str:
    if decision.rule:
        return f"the strictest rule that matches is: {decision.rule}"
    if decision.cause == "spelling":
        return "the name could be mistaken for another"
    if decision.cause == "long name":
        return "the name is too long to be judged"
    if decision.cause == "tool page":
        return "it is the page of a tool that the caller may use"
    if decision.cause == "review":
        return "the resource reviews its tools, and no admin has accepted this one as it is now"
    verb = "surely applies" if decision.faults else "matches"
    return f"no rule with a verdict {verb}, and the resource's default is {decision.verdict}"
