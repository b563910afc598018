import re
from typing import get_args

from authsrv.protocol.reasons import Reason
from authsrv.server.guard_api.activity import Event
from tests.mutations import ROOT


def test_every_reason_in_the_vocabulary_is_given_somewhere():
    """mypy checks the other direction."""
    source = "".join(path.read_text() for path in (ROOT / "authsrv").rglob("*.py") if path.name != "reasons.py")

    assert [reason for reason in get_args(Reason) if not re.search(f'"{reason}"', source)] == []


def test_the_reasons_that_guards_may_report_are_in_the_vocabulary():
    reported, _ = get_args(Event.model_fields["reason"].annotation)

    assert set(get_args(reported)) < set(get_args(Reason))
