"""Running the checks, and scoring them."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from authsrv.check import clients, login_checks, resource_checks, server_checks
from authsrv.check.login import Say
from authsrv.check.results import Result
from authsrv.outbound import late_challenge, survey
from authsrv.outbound.remote import Remote
from authsrv.protocol import text
from authsrv.protocol.mcp import anonymous

READING = [*resource_checks.CHECKS, *server_checks.CHECKS]
EVERY = [*READING, *login_checks.CHECKS]
NO_CALL_TRIED = (
    "No call was tried with a token. Only --login can tell whether the MCP server answers one, and "
    "whether the authorization server knows this resource and its scopes."
)


@dataclass(frozen=True)
class Report:
    url: str
    score: int
    tier: int
    checks: list[Result]
    clients: list[clients.Expectation]
    notes: list[str]

    @property
    def fails_a_must(self) -> bool:
        return any(result.level == "MUST" and result.status == "failed" for result in self.checks)


def _score_and_tier(results: Sequence[Result]) -> tuple[int, int]:
    """Return the percentage of applicable checks that passed, and a tier from 1 (the best) to 3.

    A check that could not run because of another's failure counts as not passed.
    """
    applicable = [result for result in results if result.applies]
    not_passed = [result for result in applicable if result.status != "passed"]
    score = 100 * (len(applicable) - len(not_passed)) // len(applicable)
    if not not_passed:
        return score, 1
    if score >= 80 and all(result.level != "MUST" for result in not_passed):
        return score, 2
    return score, 3


async def _late_sign_in(found: survey.Survey) -> clients.LateSignIn:
    url = anonymous.sign_in_url(found.url)  # authsrv's guard asks at once there.
    reply = await found.remote.request("POST", url, survey.ACCEPT, json=survey.INITIALIZE)
    async with late_challenge.session_of(found.remote, reply):
        return clients.LateSignIn(
            by_401=found.refused is not None,
            marks_its_tools=bool(found.late.protected_tools),
            url_that_asks_at_once=url if reply.status == 401 else None,
        )


async def run(
    remote: Remote, url: str, say: Say | None = None, client_id: str = "", scopes: Sequence[str] = ()
) -> Report:
    """Check the MCP server at `url`. The checks that sign in run only if there is a `say` to prompt the user with."""
    discovered = await survey.survey(remote, url, may_call_tools=True)
    results = await asyncio.gather(*(check.result(discovered) for check in READING))
    notes = []
    if say:
        context = login_checks.LoginContext(discovered, client_id, scopes, say)
        try:
            results += [await check.result(context) for check in login_checks.CHECKS]
        finally:
            notes += [text.clean(note, 400) for note in await context.clean_up()]
    else:
        notes.append(NO_CALL_TRIED)
    notes.append(clients.INFERRED)
    private = (await remote.for_urls_from(url)).private
    late = await _late_sign_in(discovered) if discovered.connects_anonymously else None
    expectations = [clients.expect(client, results, late, private=private) for client in clients.CLIENTS]
    score, tier = _score_and_tier(results)
    return Report(url, score, tier, results, expectations, notes)
