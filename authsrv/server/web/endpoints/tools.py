"""The endpoints at which a guard gets its tool rules, asks for approvals, counts calls, and reports tools and calls."""

from typing import TypeVar

import msgspec
from sqlalchemy.orm import Session
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from authsrv import clock
from authsrv.protocol import text
from authsrv.protocol.errors import malformed
from authsrv.protocol.mcp.anonymous import SessionClaim
from authsrv.protocol.mcp.approvals import ApprovalAnswer, ApprovalQuestion
from authsrv.protocol.mcp.calls import MAX_BATCH, Batch, Receipt
from authsrv.protocol.mcp.limits import DailyQuestion, MinuteReport, OthersQuestion
from authsrv.protocol.mcp.tool_rules import Rulebook
from authsrv.protocol.mcp.tools import ToolReport
from authsrv.server.core.db.models import Resource
from authsrv.server.core.records import attempts
from authsrv.server.guard_api import approvals, limits, session_claims, tool_reports, verifiers
from authsrv.server.oauth import resource_auth
from authsrv.server.oauth.resource_auth import ResourceSecret
from authsrv.server.tools import call_log, older_guards, rulebooks
from authsrv.server.web import requests
from authsrv.server.web.endpoints.base import admit, endpoint, reply

T = TypeVar("T")
MAX_REPORT = 4 * 2**20


def routes(base: str) -> list[Route]:
    return [
        endpoint(f"{base}/tool-rules", POST=give_rulebook),
        endpoint(f"{base}/tools", POST=receive_tools),
        endpoint(f"{base}/calls", POST=receive_calls),
        endpoint(f"{base}/approvals", POST=answer_question),
        endpoint(f"{base}/calls/minute-counts", POST=receive_minute_counts),
        endpoint(f"{base}/calls/counts-of-others", POST=give_counts_of_others),
        endpoint(f"{base}/calls/daily-counts", POST=count_today),
        endpoint(f"{base}/calls/session-claims", POST=claim_session),
        endpoint(f"{base}/verifiers", POST=note_verifier),
    ]


def _resource(db: Session, request: Request) -> Resource:
    offered = ResourceSecret(requests.query(request).get("resource"), requests.bearer(request))
    return resource_auth.authenticate(db, offered)


async def _admit(request: Request) -> Resource:
    return await admit(request, _resource, stage="guard")


async def _read_report(request: Request, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(await requests.body(request, MAX_REPORT), type=kind)
    except (ValueError, RecursionError) as error:
        raise malformed(f"The body is not a guard's report: {text.clean(str(error))}") from None


async def give_rulebook(request: Request) -> Response:
    await _admit(request)
    enforced_features = (requests.query(request).get("enforces") or "").split(",")

    def load(db: Session) -> Rulebook:
        resource = _resource(db, request)
        return older_guards.fit(rulebooks.load(db, resource), resource, enforced_features)

    return reply(msgspec.json.encode(await requests.instance(request).database.read(load)))


async def receive_tools(request: Request) -> Response:
    await _admit(request)
    report = await _read_report(request, ToolReport)
    await requests.instance(request).database.write(lambda db: tool_reports.receive(db, _resource(db, request), report))
    return reply({})


async def receive_calls(request: Request) -> Response:
    instance = requests.instance(request)
    resource = await _admit(request)
    batch = await _read_report(request, Batch)
    grant_ids = await instance.database.read(call_log.grant_ids, resource, batch)
    for part in call_log.parts(resource, batch, grant_ids):
        await instance.database.write_together(call_log.store, part, instance.settings.call_max_rows)
    return reply(msgspec.json.encode(Receipt(MAX_BATCH)))


async def answer_question(request: Request) -> Response:
    arrived_at = clock.ticks()
    instance = requests.instance(request)
    await _admit(request)
    question = await _read_report(request, ApprovalQuestion)

    def answer(db: Session, *, may_write: bool) -> ApprovalAnswer | None:
        return approvals.answer(db, instance, _resource(db, request), question, arrived_at, may_write=may_write)

    found = await instance.database.read(answer, may_write=False)
    return reply(msgspec.json.encode(found or await instance.database.write(answer, may_write=True)))


async def receive_minute_counts(request: Request) -> Response:
    resource = await _admit(request)
    report = await _read_report(request, MinuteReport)
    await requests.instance(request).database.write_together(limits.store_minute, resource, report)
    return reply({})


async def give_counts_of_others(request: Request) -> Response:
    resource = await _admit(request)
    question = await _read_report(request, OthersQuestion)
    counts = await requests.instance(request).database.read(limits.counts_of_others, resource, question)
    return reply(msgspec.json.encode(counts))


async def count_today(request: Request) -> Response:
    """Someone who is past their limit causes no write."""
    database = requests.instance(request).database
    resource = await _admit(request)
    question = await _read_report(request, DailyQuestion)
    answer = await database.read(limits.count_today, resource, question, may_write=False)
    answer = answer or await database.write(limits.count_today, resource, question, may_write=True)
    return reply(msgspec.json.encode(answer))


async def claim_session(request: Request) -> Response:
    resource = await _admit(request)
    claim = await _read_report(request, SessionClaim)
    is_owner = await requests.instance(request).database.write(session_claims.is_owner, resource, claim)
    return reply({"is_owner": is_owner})


async def note_verifier(request: Request) -> Response:
    attempts.about(stage="guard")
    instance = requests.instance(request)
    instance.limits.tokens.take(requests.source(request).network)
    resource_id = await instance.database.read(verifiers.resource_id_of, instance, requests.bearer(request))
    await instance.database.write(verifiers.note, resource_id)
    return reply({})
