"""Security checks, each with a test that must fail without it. There is one TOML file for each part of the code:

name = [file, the check, what replaces it, the start of the test's name]
"""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
MUTATIONS = {
    name: mutation
    for listing in sorted(Path(__file__).parent.glob("*.toml"))
    for name, mutation in tomllib.loads(listing.read_text()).items()
}
