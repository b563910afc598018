"""What the proxy was told: by flags, by the environment and by its file, in that order of precedence."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, SecretStr, ValidationError

from authsrv import files
from authsrv.core.settings import PREFIX, Duration, LogFormat
from authsrv.protocol import tomlfile
from authsrv.protocol.errors import InputError
from authsrv.serving import KEEP_ALIVE

# The server's variables that mean the same here. Its host, port and workers do not, as both may share an environment.
_FROM_ENVIRONMENT = ("keep_alive", "log_format", "access_log", "metrics_public", "metrics_token")


class Settings(BaseModel, frozen=True, str_strip_whitespace=True):
    """The settings of the proxy as a whole. They hold until it is restarted."""

    host: str = "127.0.0.1"
    port: int = Field(0, ge=0, le=65535)
    workers: int = Field(1, ge=1, le=256)
    keep_alive: Duration = Field(KEEP_ALIVE, ge=1)
    max_requests: int = Field(10_000, ge=1)
    log_format: LogFormat = "auto"
    access_log: bool = False
    metrics_public: bool = False
    metrics_token: SecretStr | None = None


IN_FILE = Settings.model_fields.keys() - {"metrics_token"}  # The file holds no secret, so that it can be committed.


@dataclass(frozen=True)
class Plan:
    settings: Settings
    upstreams: Sequence[Mapping[str, Any]]
    """The options of each, not yet validated."""


@dataclass(frozen=True)
class Source:
    """Where a plan comes from. Each worker reads it for itself, at its start and at SIGHUP."""

    path: Path | None
    upstream: Mapping[str, Any] = field(default_factory=dict)
    """The only upstream, if there is no file."""
    flags: Mapping[str, Any] = field(default_factory=dict)

    def read(self) -> Plan:
        if self.path:
            return load(self.path, self.flags)
        return Plan(_settings({}, self.flags), [self.upstream])


def load(path: Path, flags: Mapping[str, Any] | None = None) -> Plan:
    """Read the TOML file. Upstreams' options at its top hold for every upstream that does not set its own."""
    shared = _normalize_keys(tomlfile.loads(files.read(path), str(path)))
    settings = {name: shared.pop(name) for name in IN_FILE if name in shared}
    tables = shared.pop("upstream", None)
    if isinstance(tables, dict):  # Written as [upstream], with single brackets.
        tables = [tables]
    if not tables or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InputError(f"{path} needs at least one [[upstream]] table")
    return Plan(_settings(settings, flags or {}), [shared | _normalize_keys(table) for table in tables])


def _normalize_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    return {name.strip().lower().replace("-", "_"): value for name, value in table.items()}


def _settings(from_file: Mapping[str, Any], flags: Mapping[str, Any]) -> Settings:
    variables = {name: os.environ.get(PREFIX + name.upper(), "").strip() for name in _FROM_ENVIRONMENT}
    given = {**from_file, **{name: value for name, value in variables.items() if value}, **flags}
    try:
        return Settings.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{problem['loc'][0]}: {problem['msg'].removeprefix('Value error, ')}") from None
