"""Approvals: what a guard and authsrv say to each other about a call that needs one, and the form of its arguments."""

import json
from typing import Annotated, Any, Literal

import msgspec

from authsrv.protocol import jsontext
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp.targets import Target

MAX_ARGUMENTS = 64 * 1024
"""In bytes of compact JSON."""
MAX_DEPTH = 20


class Continuation(msgspec.Struct, frozen=True):
    """The next step of a multi-step call (SEP-2322) that was approved."""

    approval_id: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{24}\Z")]
    step: int


class ApprovalQuestion(msgspec.Struct):
    """What a guard sends to /approvals: may this call run now?"""

    token: str
    tool: str
    arguments: str
    """From `encode_arguments`."""
    continuation: Continuation | None = None
    names_any_target: bool = False
    """`tool` is a name as in the call log, such as prompt:summary. Otherwise it is a tool's, whatever it looks like."""

    seen_digest: Annotated[str, msgspec.Meta(pattern=r"^[\w-]{0,64}\Z")] = ""
    """Of the tool's definition that the caller was last sent. Empty if the guard does not know."""
    waits_for: float = 3
    """The seconds after which the guard gives up. A yes that was spent any later would be lost."""

    @property
    def target(self) -> Target:
        return Target.parse(self.tool) if self.names_any_target else Target("tool", self.tool)


class ApprovalAnswer(msgspec.Struct, omit_defaults=True):
    state: Literal["run", "waiting", "denied", "refused"]
    """With `run`, the approval has been spent. With `refused`, nobody can be asked."""
    id: str = ""
    """Empty if the call needs no approval after all, or is refused."""
    url: str = ""
    why: str = ""
    """Why it is refused, in words for the model."""
    is_new: bool = False
    needs_approver: bool = False
    """Someone other than the caller must decide."""
    ran_before: bool = False
    step: int = 0
    """How many steps of the call have been let through, with this one."""
    is_later_step: bool = False
    """It goes on with a call that has been counted, and passes only once. A remembered yes cannot vouch for that."""
    decided_by: str = ""
    decided_with: str = ""
    ends_with: list[str] = []
    """With `waiting`: one of these ids goes on the revocation list when the wait is over."""


class Number:
    """A JSON number as it was written. As a float, 0.1 could not be told from 0.10000000000000001."""

    __slots__ = ("digits",)

    def __init__(self, digits: str) -> None:
        self.digits = digits

    def __str__(self) -> str:
        return self.digits


def load(source: str | bytes) -> Any:
    """Parse JSON that `jsontext` has already accepted, and keep each number as a Number."""
    return json.loads(source, parse_int=Number, parse_float=Number)


def encode(value: object, order: Literal["sorted"] | None = None) -> bytes:
    try:
        return msgspec.json.encode(value, enc_hook=lambda number: msgspec.Raw(str(number)), order=order)
    except UnicodeEncodeError:
        raise InputError("it holds text that is not valid Unicode") from None


def encode_arguments(arguments: object) -> str:
    """Compact JSON, with each number as it was written. Raises InputError if a person could not be shown all of it."""
    if not isinstance(arguments, dict):
        raise InputError("its arguments are not an object")
    encoded = encode(arguments)
    if len(encoded) > MAX_ARGUMENTS:
        raise InputError(f"its arguments are larger than {MAX_ARGUMENTS // 1024} KiB, which is too much to read")
    jsontext.loads(encoded, MAX_DEPTH)
    return encoded.decode()


def canonical(unverified_arguments: str) -> str:
    """The same for two calls whose arguments differ only in spacing and the order of keys. Raises InputError."""
    jsontext.loads(unverified_arguments.encode(), MAX_DEPTH)
    arguments = load(unverified_arguments)
    encode_arguments(arguments)
    return encode(arguments, order="sorted").decode()
