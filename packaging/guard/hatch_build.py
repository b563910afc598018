"""Builds this distribution from the repository's own source files."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PARTS = ("__init__.py", "py.typed", "clock.py", "single_flight.py", "tracing.py", "guard", "protocol")


class IncludeSource(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        is_sdist = (root / "PKG-INFO").exists()
        source = root / "authsrv" if is_sdist else root.parents[1] / "authsrv"
        for part in PARTS:
            build_data["force_include"][str(source / part)] = f"authsrv/{part}"
