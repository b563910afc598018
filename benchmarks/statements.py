"""What `prepared.run` saves by using the driver's own cursor: python -m benchmarks.statements"""

import tempfile
import time
from pathlib import Path

from sqlalchemy import bindparam, select

from authsrv.server.access import facts
from authsrv.server.core.db import prepared
from authsrv.server.core.db.models import Resource
from authsrv.server.core.instance import open_instance
from authsrv.server.core.settings import Settings
from authsrv.server.manage.servers import resources
from tests.support.operations import manage
from tests.support.world import RESOURCE, SCOPES

STATEMENT = select(*facts.RESOURCES.columns).where(Resource.key == bindparam("key"))
RUNS = 2000


def microseconds(read):
    rounds = []
    for _ in range(7):
        started = time.process_time()
        for _ in range(RUNS):
            [_] = read()
        rounds.append(time.process_time() - started)
    return min(rounds) / RUNS * 1e6


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, open_instance(Settings(data_dir=Path(folder))) as instance:
        manage(instance, resources.add, resources.NewResource(RESOURCE, SCOPES))
        with instance.database.snapshot() as db:
            on_cursor = microseconds(lambda: prepared.run(db, STATEMENT, key=RESOURCE))
            in_core = microseconds(lambda: db.connection().execute(STATEMENT, {"key": RESOURCE}).all())
    print(f"one statement: {on_cursor:.0f} µs on the driver's cursor, {in_core:.0f} µs through SQLAlchemy Core")
