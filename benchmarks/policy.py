"""The cost of one policy decision, by the number of rules: python -m benchmarks.policy"""

import sys
import tempfile
import time
from pathlib import Path

from authsrv.protocol.oauth import policy
from authsrv.protocol.oauth.policy import VERDICTS, Subject
from authsrv.server.clients import rulebook
from authsrv.server.core.db.models import RuleRow
from authsrv.server.core.instance import open_instance
from authsrv.server.core.settings import Settings

SHAPES = [
    "app{}.example.com",
    "*.team{}.example.com",
    "https://apps.example.com/{}/*",
    "https://a{}.example.org/c.json",
]
SUBJECTS = [
    Subject("document", "https://app4.example.com/oauth/client.json"),
    Subject("document", "https://apps.example.com/2/oauth/client.json"),
    Subject("document", "https://nobody.example.net/client.json"),
    Subject("registered", "0" * 24, ["https://x.team1.example.com/cb", "http://localhost/cb"]),
]


def microseconds(rules: int) -> float:
    """The read of the policy's version, and then a decision that is not in the cache."""
    with tempfile.TemporaryDirectory() as folder, open_instance(Settings(data_dir=Path(folder))) as instance:
        with instance.database.transaction() as db:
            limits = {"resources": [], "scopes": [], "groups": [], "note": "", "approved": False}
            for n in range(rules):
                db.add(RuleRow(id=str(n), pattern=SHAPES[n % 4].format(n), verdict=VERDICTS[n % 3], **limits))
            rulebook.mark_changed(db)
        with instance.database.snapshot() as db:
            rounds = []
            for _ in range(7):
                start = time.process_time()
                for subject in SUBJECTS * 250:
                    policy.decide(rulebook.load(db).rules, "allow", subject, None, time.time())
                rounds.append((time.process_time() - start) * 1000)
    return min(rounds)


if __name__ == "__main__":
    few = microseconds(10)
    many = microseconds(10_000)
    print(f"10 rules: {few:.0f} µs a decision\n10,000 rules: {many:.0f} µs a decision ({many / few:.2f} times)")
    sys.exit(many > 1.5 * few)
