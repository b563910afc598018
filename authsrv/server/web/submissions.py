"""One submission acts once. A form or API request that is sent again gets the first one's answer.

Before a request acts, `begin` claims its id in the database, so the claim holds on every replica. `keeping_answers`
then stores the response, encrypted, before the sender sees it. A second request with that id waits for it.
"""

import asyncio
import json
import logging
from dataclasses import asdict, dataclass

from sqlalchemy import delete, update
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Scope, Send

from authsrv import clock
from authsrv.protocol.errors import Refusal
from authsrv.server.core import single_use
from authsrv.server.core.db.models import Submission
from authsrv.server.core.db.statements import insert_new
from authsrv.server.core.instance import Instance
from authsrv.server.web import requests

log = logging.getLogger(__name__)

ANSWER_LIFETIME = 300
REFUSED_FOR = 7 * 86400
"""A page that answers a POST can be reloaded long after its answer is gone. For this long, that is refused."""
_MAX_WAIT = 30
_POLL_INTERVAL = 0.05
_CLAIM = "authsrv.claim"


@dataclass(frozen=True)
class StoredResponse:
    status: int
    headers: list[tuple[str, str]]
    body: str
    context: dict[str, str]
    """What the first request gave to `begin`, by which the caller decides whether a later one may see this."""

    def response(self) -> Response:
        response = Response(self.body, self.status)
        response.raw_headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in self.headers]
        return response


@dataclass(eq=False)
class ResentError(Exception):
    """The request has been carried out already. `response` is what it got then."""

    response: Response


@dataclass
class _Claim:
    id: str
    context: dict[str, str]
    has_acted: bool = True


async def earlier_answer(instance: Instance, submission_id: str) -> StoredResponse | None:
    """Return the answer to this submission, waiting for it if need be. Return None if it has not been made before."""
    give_up_at = clock.ticks() + _MAX_WAIT
    while submission := await instance.database.read(_find, submission_id):
        if submission.answer_encrypted:
            return StoredResponse(
                **json.loads(instance.keys.decrypt(submission.answer_encrypted, _place(submission_id)))
            )
        if clock.ticks() >= give_up_at:
            raise _refusal("This was sent before, and has not finished. See whether it took effect before you retry.")
        await asyncio.sleep(_POLL_INTERVAL)
    return None


async def begin(request: Request, submission_id: str, context: dict[str, str]) -> StoredResponse | None:
    """Claim the submission for this request and return None, or else return the answer that another request got."""
    instance = requests.instance(request)
    while not await instance.database.write(_claim, submission_id):
        # With no answer, the other request was refused and has given its claim up.
        if answer := await earlier_answer(instance, submission_id):
            return answer
    request.scope[_CLAIM] = _Claim(submission_id, context)
    return None


async def forget(instance: Instance, submission_id: str) -> None:
    """Drop a stored answer, so that the submission can be carried out again."""
    answered = delete(Submission).where(Submission.id == submission_id, Submission.answer_encrypted.is_not(None))
    await instance.database.write(lambda db: db.execute(answered).close())


def changed_nothing(request: Request) -> None:
    """Do not keep this request's answer, so that it runs again if it is sent again. A refusal never is kept."""
    if claim := request.scope.get(_CLAIM):
        claim.has_acted = False


def already_done() -> Refusal:
    return _refusal("This was sent before and carried out, so it is not done again. Its result is no longer shown.")


def keeping_answers(scope: Scope, send: Send) -> Send:
    """Wrap `send`, so that the response to a request that holds a claim is stored before it goes out."""
    held: list[Message] = []

    async def send_once_stored(message: Message) -> None:
        if _CLAIM not in scope:
            return await send(message)
        held.append(message)
        if message["type"] == "http.response.body" and not message.get("more_body"):
            await _settle(scope["authsrv"], scope.pop(_CLAIM), held)
            for part in held:
                await send(part)

    return send_once_stored


async def _settle(instance: Instance, claim: _Claim, messages: list[Message]) -> None:
    start, *chunks = messages
    try:
        if claim.has_acted and start["status"] < 400:
            headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in start["headers"]]
            body = b"".join(chunk.get("body", b"") for chunk in chunks).decode()
            answer = StoredResponse(start["status"], headers, body, claim.context)
            await instance.database.write(_store, instance, claim.id, answer)
        else:
            await instance.database.write(_release, claim.id)
    except (SQLAlchemyError, Refusal):
        # The sender must still get the response, which may hold a secret. The claim stays, and stops a second try.
        log.warning("The answer to a form could not be stored.", exc_info=True)


def _find(db: Session, submission_id: str) -> Submission | None:
    submission = db.get(Submission, submission_id)
    return submission if submission and submission.expires_at > clock.now() else None


def _claim(db: Session, submission_id: str) -> bool:
    now = clock.now()
    db.execute(delete(Submission).where(Submission.id == submission_id, Submission.expires_at <= now))
    if not insert_new(db, Submission, id=submission_id, expires_at=now + ANSWER_LIFETIME):
        return False
    if single_use.was_used(db, "submission", submission_id):
        raise already_done()
    return True


def _store(db: Session, instance: Instance, submission_id: str, answer: StoredResponse) -> None:
    encrypted = instance.keys.encrypt(json.dumps(asdict(answer)).encode(), _place(submission_id))
    stored = {"answer_encrypted": encrypted, "expires_at": clock.now() + ANSWER_LIFETIME}
    db.execute(update(Submission).where(Submission.id == submission_id).values(stored))
    if answer.status == 200:
        single_use.use(db, "submission", submission_id, until=clock.now() + REFUSED_FOR)


def _release(db: Session, submission_id: str) -> None:
    db.execute(delete(Submission).where(Submission.id == submission_id))


def _place(submission_id: str) -> str:
    return f"submission {submission_id}"


def _refusal(description: str) -> Refusal:
    remedy = "None. To do it a second time, open the form anew, or send another Idempotency-Key."
    return Refusal("invalid_request", description, reason="sent twice", remedy=remedy, status=409)
