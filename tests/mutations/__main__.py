"""Show that security tests can fail: remove one check at a time from a copy of the code, and run its test.

make mutations ARGS='part of a name'
"""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.mutations import MUTATIONS, ROOT


def is_caught(name):
    path, check, without, test = MUTATIONS[name]
    [module] = [file for file in (ROOT / "tests").rglob("test_*.py") if f"def test_{test}" in file.read_text()]
    with tempfile.TemporaryDirectory() as folder:
        for part in ("authsrv", "migrations", "templates", "tests", "benchmarks", "examples"):
            shutil.copytree(ROOT / part, Path(folder, part), ignore=shutil.ignore_patterns("node_modules"))
        shutil.copy(ROOT / "pyproject.toml", folder)
        for installed in ("tests/node/node_modules", ".venv-mcp1"):  # Without these, some tests would skip.
            Path(folder, installed).symlink_to(ROOT / installed)
        source = Path(folder, "authsrv", path)
        source.write_text(source.read_text().replace(check, without))
        if source.suffix == ".py":
            compile(source.read_text(), path, "exec")
        command = [sys.executable, "-m", "pytest", "-qx", module.relative_to(ROOT), "-k", f"test_{test}"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    caught = done.returncode == 1 and " failed" in done.stdout.splitlines()[-1]
    print("caught  " if caught else "SURVIVED", name, flush=True)
    return caught


if __name__ == "__main__":
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        chosen = [name for name in MUTATIONS if any(word in name for word in sys.argv[1:] or [""])]
        results = list(threads.map(is_caught, chosen))
    print(f"{sum(results)} of {len(results)} removed checks were caught")
    sys.exit(not all(results))
