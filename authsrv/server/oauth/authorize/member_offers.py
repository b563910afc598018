"""The portal's members as checkboxes, at consent and at /account, and reading what the user has ticked."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy.orm import Session

from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.mcp.targets import Target
from authsrv.protocol.mcp.tool_rules import Asker
from authsrv.protocol.oauth.params import Params
from authsrv.server import resources
from authsrv.server.access import entitlement, portal_members
from authsrv.server.access.portal_members import Choices, Judged, Parent
from authsrv.server.access.refusals import denied
from authsrv.server.core.db.models import Resource
from authsrv.server.resources import portal
from authsrv.server.tools import enforcement, rulebooks


@dataclass(frozen=True)
class Ticks:
    """What a form has ticked."""

    servers: Sequence[str] = ()
    """The members' ids."""
    scopes: Sequence[str] = ()
    """Each is a member's id, a space and a scope."""

    @classmethod
    def of_form(cls, form: Params) -> "Ticks":
        """The boxes have short names. The form says whose each was, since an admin may have renamed it meanwhile."""
        ids = dict(offered.partition(" ")[::2] for offered in form.all("offered"))
        scopes = [ticked.partition(" ") for ticked in form.all("server_scope")]
        return cls(
            [ids[name] for name in form.all("server") if name in ids],
            [f"{ids[name]} {scope}" for name, _, scope in scopes if name in ids],
        )

    def scopes_of(self, member_id: str) -> set[str]:
        return {ticked.partition(" ")[2] for ticked in self.scopes if ticked.startswith(f"{member_id} ")}


@dataclass(frozen=True)
class MemberOffer:
    judged: Judged
    tools: int | None
    """How many the rules let this user see. None if authsrv has not learned them."""
    passes_email: bool
    exchange_targets: list[str]
    enforces_read_only: bool


def on_offer(db: Session, parent: Parent) -> list[Judged]:
    return [judged for judged in portal_members.judge_all(db, parent) if _is_shown(judged)]


def _is_shown(judged: Judged) -> bool:
    return judged.can_be_ticked or judged.needs_second_factor


def require_some(db: Session, parent: Parent) -> None:
    """Refuse a request for the portal through which nothing could be used."""
    if portal.find(db) is None:
        raise resources.unknown(db, parent.resource.key)
    everything = portal_members.judge_all(db, parent)
    if any(judged.can_be_ticked for judged in everything):
        return
    refusals = [judged.refusal for judged in filter(_is_shown, everything) if judged.refusal]
    raise refusals[0] if refusals else _none_is_open(everything)


def _none_is_open(everything: list[Judged]) -> Refusal:
    refusals = {judged.member.short_name: judged.refusal for judged in everything if judged.refusal}
    if len({refusal.description for refusal in refusals.values()}) == 1:
        return next(iter(refusals.values()))
    return denied(
        "None of the MCP servers here is open to your account with this app. Ask your admin.",
        reason="no member allowed",
        remedy="Let this user and this client use one of the portal's members.",
        detail="; ".join(f"{name}: {refusal.reason}" for name, refusal in refusals.items()),
    )


def describe(db: Session, parent: Parent) -> list[MemberOffer]:
    user = parent.user
    if user is None:
        return []
    asker = Asker(frozenset(user.groups), parent.client_id, False, user.id)
    return [
        MemberOffer(
            judged,
            tools=_count_tools(db, judged.member, asker),
            passes_email=entitlement.passes_email(user, judged.member),
            exchange_targets=resources.labels(db, list(judged.member.exchanges)),
            enforces_read_only=enforcement.can_limit_to_reading(judged.member),
        )
        for judged in on_offer(db, parent)
    ]


def _count_tools(db: Session, member: Resource, asker: Asker) -> int | None:
    judge = rulebooks.judge(db, member)
    if not judge.rulebook.tools:
        return None
    return sum(judge.decide_at_best(Target("tool", name), asker).allowed for name in judge.rulebook.tools)


def first_ticks(offers: Sequence[MemberOffer]) -> Ticks:
    """Every member, with the scopes that a client which names none would be asking for."""
    members = [offer.judged for offer in offers if offer.judged.can_be_ticked]
    return Ticks(
        [judged.member.id for judged in members],
        [f"{judged.member.id} {name}" for judged in members for name in default_scopes(judged)],
    )


def default_scopes(judged: Judged) -> list[str]:
    defaults = [name for name in judged.scopes if name in judged.member.default_scopes]
    return judged.scopes if judged.member.tick_all or not defaults else defaults


def chosen(offered: Sequence[Judged], ticks: Ticks) -> Choices:
    """A member that the user may not tick is left out. Raises InputError if one has none of its scopes ticked."""
    choices = {}
    for judged in offered:
        member = judged.member
        if member.id not in ticks.servers or not judged.can_be_ticked:
            continue
        ticked_scopes = ticks.scopes_of(member.id)
        choices[member.id] = [name for name in judged.scopes if name in ticked_scopes]
        if judged.scopes and not choices[member.id]:
            raise InputError(f"Tick at least one permission for {member.name or member.short_name}, or untick it.")
    return choices
