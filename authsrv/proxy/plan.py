"""What the proxy was told: by flags, by the environment and by its file, in that order of precedence."""

import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, SecretStr, ValidationError

from authsrv import files
from authsrv.protocol import text, tomlfile
from authsrv.protocol.addresses import Network, parse_networks
from authsrv.protocol.errors import InputError
from authsrv.serving.settings import KEEP_ALIVE, PREFIX, Duration, LogFormat, config_file

# The server's variables that mean the same here. Its host, port and workers do not, as both may share an environment.
_FROM_ENVIRONMENT = (
    "keep_alive",
    "log_format",
    "access_log",
    "metrics_public",
    "metrics_token",
    "data_dir",
    "fetch_proxy",
    "fetch_ca_file",
    "trusted_proxies",
)


class ProxySettings(BaseModel, frozen=True, str_strip_whitespace=True):
    """The settings of the proxy as a whole. They hold until it is restarted."""

    host: str = "127.0.0.1"
    port: int = Field(0, ge=0, le=65535)
    workers: int = Field(1, ge=1, le=256)
    keep_alive: Duration = Field(KEEP_ALIVE, ge=1)
    max_requests: int = Field(10_000, ge=1)
    max_processes: int = Field(100, ge=1)
    max_processes_per_user: int = Field(20, ge=1)
    data_dir: Path = Path("data")
    log_format: LogFormat = "auto"
    access_log: bool = False
    metrics_public: bool = False
    metrics_token: SecretStr | None = None
    fetch_proxy: SecretStr | None = None
    fetch_ca_file: Path | None = None
    fetch_allow_networks: tuple[Network, ...] = ()
    """Only stored upstreams are limited in their addresses, so only the server sets this."""
    trusted_proxies: Annotated[tuple[Network, ...], BeforeValidator(parse_networks)] = ()
    """For each upstream that does not have this option of the guard."""


# These are secret, the server's, or also an upstream's.
_NOT_IN_FILE = {"metrics_token", "fetch_proxy", "fetch_ca_file", "fetch_allow_networks", "trusted_proxies"}
IN_FILE = ProxySettings.model_fields.keys() - _NOT_IN_FILE


@dataclass(frozen=True)
class Plan:
    settings: ProxySettings
    upstreams: Sequence[Mapping[str, Any]]
    """The options of each, not yet validated."""
    settings_in_file: frozenset[str] = frozenset()
    private_paths: Sequence[Path] = ()
    """authsrv's own files, which no command may reach."""


@dataclass(frozen=True)
class PlanSource:
    """Where a plan comes from. Each worker reads it for itself, at its start and at SIGHUP."""

    path: Path | None
    upstream: Mapping[str, Any] = field(default_factory=dict)
    """Upstream options from flags. They are the only upstream if there is no file, and hold for all in a JSON file."""
    flags: Mapping[str, Any] = field(default_factory=dict)
    base_url: str | None = None
    """An upstream that names no resource is served beneath this."""
    server_config: Path | None = None
    """The server's settings file, if a flag names it."""

    def read(self, *, may_be_empty: bool = False) -> Plan:
        """A file with no server is taken for a mistake at the start. At a reload it stops the last one."""
        plan = self._read()
        if not plan.upstreams and not may_be_empty:
            raise InputError(
                f'{self.path} needs "mcpServers" with a server that is not disabled, or at least one [[upstream]] table'
            )
        # A proxy on its own may share its machine and its environment with the server.
        variables = (os.environ.get(f"{PREFIX}{name}_FILE") for name in ("SECRET_KEY", "DATABASE_URL"))
        private = (self.path, config_file(self.server_config), *variables)
        return replace(plan, private_paths=[Path(path) for path in private if path])

    def _read(self) -> Plan:
        if self.path is None:
            return Plan(_settings({}, self.flags), [_with_resource(self.upstream, self.base_url)])
        raw = files.read(self.path)
        try:
            source = text.decode_file(raw)
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None
        if not source.strip():
            raise InputError(f"{self.path} is empty")
        if source.lstrip().startswith(("{", "/")) or self.path.suffix.lower() in (".json", ".jsonc"):
            from authsrv.proxy import mcp_servers

            return self._from_json(mcp_servers.parse(source, str(self.path)))
        return self._from_toml(_normalize_keys(tomlfile.loads(raw, str(self.path))))

    def _from_json(self, entries: list[dict[str, Any]]) -> Plan:
        """That format has no place for what all servers share, so flags give it."""
        shared = dict(self.upstream)
        base_url = shared.pop("resource", self.base_url)
        if "url" in shared:
            raise InputError("give the upstream's URL or --config, but not both")
        if base_url is None and not all("resource" in entry for entry in entries):
            raise InputError("with a JSON file, give --issuer, and --resource with the start of the servers' URLs")
        upstreams = [_with_resource(shared | _normalize_keys(entry), base_url) for entry in entries]
        return Plan(_settings({}, self.flags), upstreams)

    def _from_toml(self, shared: dict[str, Any]) -> Plan:
        """Upstreams' options at the top hold for every upstream that does not set its own."""
        if self.upstream:
            raise InputError(
                "with --config, only --host, --port, --workers, --keep-alive and --max-requests may be given; "
                "the rest goes in the file"
            )
        settings = {name: shared.pop(name) for name in IN_FILE if name in shared}
        tables = shared.pop("upstream", [])
        if isinstance(tables, dict):  # Written as [upstream], with single brackets.
            tables = [tables]
        is_misspelt = not tables and any(isinstance(value, list | dict) for value in shared.values())
        if is_misspelt or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise InputError(f"{self.path} needs at least one [[upstream]] table")
        upstreams = [_with_resource(shared | _normalize_keys(table), self.base_url) for table in tables]
        return Plan(_settings(settings, self.flags), upstreams, frozenset(settings))


def _with_resource(options: Mapping[str, Any], base_url: str | None) -> Mapping[str, Any]:
    """Turn `path`, or else `name`, into `resource`."""
    if "path" in options and (base_url is None or "resource" in options):
        raise InputError("path stands in place of resource, and only for `authsrv serve --proxy`")
    if base_url is None or "resource" in options:
        return options
    others = dict(options)
    slug = _slug(str(options.get("name", "")))
    path = others.pop("path", slug and f"{slug}/mcp")
    if not isinstance(path, str) or not path:
        raise InputError('each upstream needs a name with letters in it, or a path such as path = "/notes"')
    return others | {"resource": f"{base_url.strip().rstrip('/')}/{path.strip().strip('/')}"}


def _slug(name: str) -> str:
    """A name with no ASCII letter or digit is written in Punycode, as in a host name."""
    if ascii_words := re.findall("[a-z0-9_]+", name.lower()):
        return "-".join(ascii_words)
    letters = "".join(re.findall(r"\w+", unicodedata.normalize("NFC", name).lower()))
    return letters and f"xn--{letters.encode('punycode').decode()}"


def _normalize_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    return {name.strip().lower().replace("-", "_"): value for name, value in table.items()}


def _settings(from_file: Mapping[str, Any], flags: Mapping[str, Any]) -> ProxySettings:
    variables = {name: os.environ.get(PREFIX + name.upper(), "").strip() for name in _FROM_ENVIRONMENT}
    given = {**from_file, **{name: value for name, value in variables.items() if value}, **flags}
    try:
        return ProxySettings.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{problem['loc'][0]}: {problem['msg'].removeprefix('Value error, ')}") from None
