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
    mutation = MUTATIONS[name]
    try:
        path, mutated = mutation.apply()
        module = mutation.test_module()
        if path.suffix == ".py":
            compile(mutated, path, "exec")
    except (LookupError, SyntaxError) as error:
        print("OUTDATED", name, error, flush=True)
        return False
    with tempfile.TemporaryDirectory() as folder:
        for part in ("authsrv", "migrations", "templates", "tests", "benchmarks", "examples"):
            shutil.copytree(ROOT / part, Path(folder, part), ignore=shutil.ignore_patterns("node_modules"))
        shutil.copy(ROOT / "pyproject.toml", folder)
        for installed in ("tests/node/node_modules", ".venv-mcp1"):  # Without these, some tests would skip.
            Path(folder, installed).symlink_to(ROOT / installed)
        Path(folder, path).write_text(mutated)
        command = [sys.executable, "-m", "pytest", "-qx", module, "-k", f"test_{mutation.test}"]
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
