"""The calls that a guard reports to authsrv's call log. A report never holds a call's result."""

from typing import Annotated, Literal, get_args

import msgspec

Outcome = Literal["ok", "error", "continued", "unknown", "waiting", "refused", "limited"]
"""docs/tools.md says what each means."""
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
NOT_RUN: tuple[Outcome, ...] = ("refused", "limited")
MAX_BATCH = 2000
MAX_NAMED_LOSSES = 100
"""In one batch."""
REMIND_EVERY = 30
"""While a call that it has reported is running, a guard sends a batch at least this often."""

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**40)]
_Time = Annotated[float, msgspec.Meta(ge=0, le=2**40)]


class Call(msgspec.Struct, array_like=True, gc=False):
    """It is sent as an array, so a later release may add fields only at the end."""

    at: _Time
    subject: str
    user: str | None
    client_id: str
    gid: str
    """The public id of its grant."""
    tool: str
    trace_id: str
    outcome: str = "unknown"
    rule: str = ""
    """The id of the rule that decided."""
    cause: str = ""
    """Why it was not run."""
    reference: str = ""
    """What the caller was told to quote."""
    duration_ms: _Time = 0
    organization: str | None = None
    approval: str = ""
    decided_by: str = ""
    decided_with: str = ""
    running_id: _Count = 0
    """Set once it has been reported as running. The report of its end then replaces that one."""
    arguments: str = ""
    """Only those that a rule records, as `recorded.py` writes them."""


class Batch(msgspec.Struct):
    """What a guard sends to /calls.

    Each process numbers its calls, and a batch holds those from `first` on: the dropped ones, `calls`, and then
    `running`. authsrv remembers how far it has come with each sender, so a batch that is sent again counts once.
    """

    sender: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{24}\Z")]
    first: _Count
    dropped: _Count
    calls: Annotated[list[Call], msgspec.Meta(max_length=MAX_BATCH)]
    sent_at: _Time = 0
    """This and each call's `at` may be by any clock, since only their difference counts."""
    running: Annotated[list[Call], msgspec.Meta(max_length=MAX_BATCH)] = []
    """Calls that have not ended, and would never be logged if the guard were killed."""
    dropped_by: Annotated[dict[str, _Count], msgspec.Meta(max_length=MAX_NAMED_LOSSES)] = {}
    """How many of the dropped calls were each user's, by name. A machine goes by its subject."""


class Receipt(msgspec.Struct):
    """What /calls answers."""

    max_batch: Annotated[int, msgspec.Meta(ge=1)] = 500
    """The most calls that this authsrv takes at once. Every release takes the default."""
