import importlib
import json
from pathlib import Path

import pytest

from tests.releases.surface import surface

SNAPSHOTS = sorted(Path(__file__).parent.glob("*/surface.json"))


def test_every_name_that_a_release_offered_is_still_offered():
    offered = surface()

    lost = [
        f"{snapshot.parent.name}, {part}: {name}"
        for snapshot in SNAPSHOTS
        for part, names in json.loads(snapshot.read_text()).items()
        for name in names
        if name not in offered[part]
    ]

    assert SNAPSHOTS
    assert lost == []


@pytest.mark.parametrize(
    ("module", "name"), [("authsrv.protocol.errors", "InputError"), ("authsrv.guard.issuer", "UnreachableError")]
)
def test_the_guards_exceptions_keep_their_import_paths_and_are_exported(module, name):
    guard = importlib.import_module("authsrv.guard")

    assert getattr(importlib.import_module(module), name) is getattr(guard, name)
    assert name in guard.__all__
