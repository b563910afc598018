"""Fuzz one of our parsers with atheris: python -m tests.fuzz TARGET SECONDS"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["authsrv"]):
    from tests.fuzz_targets import SEEDS, seeds_of

if __name__ == "__main__":
    [target] = [function for function in SEEDS if function.__name__ == sys.argv[1]]
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds_of(target)):
            Path(corpus, str(number)).write_bytes(seed)
        limits = [f"-max_total_time={sys.argv[2]}", "-timeout=5", "-seed=1", f"-artifact_prefix={corpus}/"]
        atheris.Setup([sys.argv[0], corpus, *limits], target)
        atheris.Fuzz()
