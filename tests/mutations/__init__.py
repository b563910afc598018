"""Checks whose loss would let someone in, each with a test that must fail without it. The TOML files hold:

name = [the check, what replaces it, the start of the test's name, optionally the code that follows the check]

A check is found by its text, in whichever file it is and however it is wrapped or indented.
"""

import functools
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]


@functools.cache
def sources():
    paths = [*(ROOT / "authsrv").rglob("*.py"), *(ROOT / "templates").rglob("*.html")]
    return {path.relative_to(ROOT): path.read_text() for path in paths}


def any_spacing(code):
    return r"\s+".join(map(re.escape, code.split()))


@dataclass(frozen=True)
class Mutation:
    check: str
    replacement: str
    test: str
    followed_by: str = ""

    def apply(self):
        """Return the path of the one file that has the check, and its text without the check."""
        pattern = re.compile(rf"{any_spacing(self.check)}(?=\s*{any_spacing(self.followed_by)})")
        found = [path for path, text in sources().items() if pattern.search(text)]
        if len(found) != 1:
            raise LookupError(f"the check is in {len(found)} files")
        return found[0], pattern.sub(lambda _: self.replacement, sources()[found[0]])

    def test_module(self):
        found = [path for path in (ROOT / "tests").rglob("test_*.py") if f"def test_{self.test}" in path.read_text()]
        if len(found) != 1:
            raise LookupError(f"the test is in {len(found)} files")
        return found[0].relative_to(ROOT)


MUTATIONS = {
    name: Mutation(*fields)
    for listing in sorted(Path(__file__).parent.glob("*.toml"))
    for name, fields in tomllib.loads(listing.read_text()).items()
}
