"""Which real clients would connect, inferred from how they are known to behave. None of them is run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from authsrv.check.results import Result

INFERRED = "This is inferred from the clients' known behaviour. None of them was run."

# Each of these is a set of check names.
_REQUIRED_BY_ALL = (
    "reachable",
    "tls",
    "no-redirect",
    "host-accepted",
    "token-required",
    "resource-metadata",
    "resource-spelling",
    "server-metadata",
    "https-urls",
    "code-flow",
    "token-endpoint",
    "pkce",
    "sign-in",
    "token-accepted",
)
_LOCAL = ("loopback-redirects",)
_CHECKS_ISS = (*_LOCAL, "iss-returned")
_STRICT = (*_CHECKS_ISS, "issuer-spelling")


@dataclass(frozen=True)
class ClientProfile:
    name: str
    stopped_by: tuple[str, ...]
    """The checks whose failure stops this client, besides those that stop every client."""
    document: Literal["built in", "if given", "never"] = "if given"
    """Whether it has a metadata document of its own, can be configured with one, or cannot use one."""
    document_needs: tuple[str, ...] = ()
    """The checks that must pass before it will use a document."""
    hindered_by: tuple[str, ...] = ()
    """The checks whose failure may stop it."""
    signs_in_late: bool = True
    """Whether a 401 makes it sign in after it has connected."""
    reads_tool_errors: bool = False
    """Whether it signs in for a challenge in the error of a tool that has `securitySchemes`."""
    hosted: bool = False
    """Whether it connects from its maker's servers, rather than from the user's machine."""


CLIENTS = (
    ClientProfile("Python SDK 2", _CHECKS_ISS, document_needs=("iss-advertised", "public-clients")),
    ClientProfile("Python SDK 2, OAuthClientProvider", _STRICT),
    ClientProfile("Python SDK 1", _LOCAL),
    ClientProfile("FastMCP", _STRICT),
    ClientProfile("TypeScript SDK 1", _LOCAL),
    ClientProfile("TypeScript SDK 2", _STRICT),
    ClientProfile("mcp-remote", _STRICT, hindered_by=("challenge-on-every-method",)),
    ClientProfile("Inspector", _STRICT),
    ClientProfile(
        "Codex",
        _CHECKS_ISS,
        document="built in",
        document_needs=("public-clients",),
        hindered_by=("challenge-on-every-method",),
        signs_in_late=False,
    ),
    ClientProfile(
        "Claude Code", _CHECKS_ISS, document="built in", hindered_by=("resource-well-known",), signs_in_late=False
    ),
    ClientProfile(
        "Gemini CLI",
        (*_CHECKS_ISS, "resource-exact", "same-origin"),
        document="never",
        signs_in_late=False,
        hindered_by=("challenge-on-every-method",),
    ),
    ClientProfile("VS Code", _LOCAL, document="built in"),
    ClientProfile("Cursor", _LOCAL, document="built in"),
    ClientProfile("claude.ai", (), document="built in", document_needs=("public-clients",), hosted=True),
    ClientProfile("ChatGPT", (), document="built in", signs_in_late=False, reads_tool_errors=True, hosted=True),
)


@dataclass(frozen=True)
class Expectation:
    client: str
    connects: Literal["yes", "no", "maybe"]
    why: str


@dataclass(frozen=True)
class LateSignIn:
    """How a server asks for a token, if it lets a client connect without one."""

    by_401: bool
    marks_its_tools: bool
    url_that_asks_at_once: str | None


def _late_trouble(client: ClientProfile, late: LateSignIn) -> str | None:
    if client.reads_tool_errors and late.marks_its_tools:
        return None
    if client.signs_in_late and late.by_401:
        return None
    if late.url_that_asks_at_once:
        return f"it may not sign in once it has connected: give it {late.url_that_asks_at_once}"
    if late.by_401:
        return "it connects without a token, and its user may have to begin the sign-in"
    return "it connects without a token, and was not seen to be asked for one in a way that it reads"


def expect(client: ClientProfile, results: Sequence[Result], late: LateSignIn | None, *, private: bool) -> Expectation:
    """Predict whether the client would connect and sign in. `private` says that the server's address is private."""
    failed = {result.name for result in results if result.status == "failed"}
    if late:  # It connects, whatever that check has found.
        failed.discard("token-required")
    passed = {result.name for result in results if result.status == "passed"}
    if stopped := [name for name in (*_REQUIRED_BY_ALL, *client.stopped_by) if name in failed]:
        return Expectation(client.name, "no", f"stopped by {', '.join(stopped)}")
    if client.hosted and private:
        return Expectation(client.name, "no", "it calls from the internet, and this server's address is private")
    can_use_document = client.document != "never" and passed.issuperset(("client-documents", *client.document_needs))
    uses_own_document = can_use_document and client.document == "built in"
    if not uses_own_document and "registration" not in passed:
        needed = "a document of its own" if can_use_document else "a client id from your admin"
        return Expectation(client.name, "maybe", f"it cannot register, so it needs {needed}")
    if late and (trouble := _late_trouble(client, late)):
        return Expectation(client.name, "maybe", trouble)
    if hindered := [name for name in (*client.hindered_by, "issuer-spelling", "made-up-token") if name in failed]:
        return Expectation(client.name, "maybe", f"{', '.join(hindered)} may stop it")
    return Expectation(client.name, "yes", "by its document" if uses_own_document else "by registering")
