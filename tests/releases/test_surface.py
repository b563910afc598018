import json
from pathlib import Path

from tests.releases.surface import is_in_the_manual, surface

SNAPSHOTS = sorted(Path(__file__).parent.glob("*/surface.json"))


def test_every_name_that_a_releases_manual_showed_is_still_offered():
    offered = surface()

    lost = [
        f"{snapshot.parent.name}, {part}: {name}"
        for snapshot in SNAPSHOTS
        for part, names in json.loads(snapshot.read_text()).items()
        for name in names
        if is_in_the_manual(part, name) and name not in offered[part]
    ]

    assert SNAPSHOTS
    assert lost == []
