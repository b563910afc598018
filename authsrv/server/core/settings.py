"""The server's settings. Flags take precedence over AUTHSRV_* variables, and those over authsrv.toml."""

import logging
import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, SecretStr, ValidationError, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from authsrv import files
from authsrv.protocol import text, tomlfile, urls
from authsrv.protocol.addresses import Network, parse_networks
from authsrv.protocol.errors import InputError
from authsrv.serving.settings import KEEP_ALIVE, PREFIX, Duration, LogFormat, config_file

log = logging.getLogger(__name__)

MAX_TOKEN_TTL = 86400
DEFAULT_ISSUER = "http://localhost:9000"
# These AUTHSRV_* variables are read elsewhere, or are set by Kubernetes for a service that is named authsrv.
_NOT_SETTINGS = re.compile(r"CONFIG|SEAL_KEY|METRICS_TOKEN|RESOURCE_SECRET|UPSTREAM_\w+|SERVICE_\w+|PORT_[0-9]+_\w+")


def _colour(value: object) -> str:
    digits = str(value).strip().lower().removeprefix("#")
    if not re.fullmatch("([0-9a-f]{3}){0,2}", digits):
        raise InputError("write a colour in hexadecimal, as in #0b7285")
    if not digits:
        return ""
    if len(digits) == 3:
        digits = "".join(digit * 2 for digit in digits)
    return f"#{digits}"


Networks = Annotated[tuple[Network, ...], NoDecode, BeforeValidator(parse_networks)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, str_strip_whitespace=True)

    issuer: str = Field("", description="The public URL: https unless loopback. It may have a path.")
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(9000, ge=1, le=65535, description="The port to listen on.")
    workers: int = Field(1, ge=1, le=256, description="The number of server processes.")
    data_dir: Path = Field(Path("data"), description="Holds the SQLite file and the generated secret key.")
    database_url: SecretStr | None = Field(None, description="A `postgresql://` or `sqlite:///` URL.")
    database_url_file: Path | None = Field(None, description="A file that holds the database URL.")
    secret_key: SecretStr | None = Field(None, description="Encrypts the stored keys; 32 characters or more.")
    secret_key_file: Path | None = Field(None, description="A file that holds the secret key.")
    access_token_ttl: Duration = Field(900, ge=1, le=MAX_TOKEN_TTL, description="How long an access token lasts.")
    refresh_grace: Duration = Field(60, ge=0, description="How long a replaced refresh token still works.")
    refresh_grace_same_address: Duration = Field(
        3600, ge=0, description="The same, for the address that last refreshed."
    )
    strict_assertion_audience: bool = Field(
        False, description="Refuse client assertions addressed to the token endpoint rather than the issuer."
    )
    dpop_nonces: bool = Field(False, description="Demand a nonce in DPoP proofs at the token endpoint.")
    fetch_allow_networks: Networks = Field((), description="Private networks from which documents may be fetched.")
    fetch_ca_file: Path | None = Field(None, description="More certificate authorities for the fetcher, as PEM.")
    fetch_proxy: SecretStr | None = Field(None, description="An HTTP proxy for the fetcher.")
    trusted_proxies: Networks = Field((), description="Reverse proxies whose `X-Forwarded-For` is believed.")
    key_rotation: Duration = Field(90 * 86400, ge=0, description="How often signing keys are replaced; 0 for never.")
    audit_retention: Duration = Field(0, ge=0, description="How long audit entries are kept; 0 for ever.")
    call_retention: Duration = Field(30 * 86400, ge=1, description="How long the call log keeps a call.")
    call_max_rows: int = Field(1_000_000, ge=0, le=10**10, description="The most calls that it keeps; 0 for none.")
    keep_alive: Duration = Field(
        KEEP_ALIVE, ge=1, description="How long an idle connection stays open. It must outlast a reverse proxy's pool."
    )
    log_format: LogFormat = Field("auto", description="`text`, `json`, or JSON unless on a terminal.")
    access_log: bool = Field(False, description="Log every request, without its query.")
    metrics_public: bool = Field(False, description="Serve `/metrics` without an API key.")
    passwords: bool = Field(True, description="Let users sign in with a password.")
    brand_name: str = Field("", max_length=80, description="Your organization's name, shown on every page.")
    brand_logo: Path | None = Field(None, description="Its logo: a PNG, JPEG, WebP or SVG file.")
    brand_accent: Annotated[str, BeforeValidator(_colour)] = Field("", description="The accent colour, as `#0b7285`.")
    template_dir: Path | None = Field(None, description="A folder of templates that override ours.")
    rate_limits: bool = Field(True, description="Limit requests per address. Password throttling is always on.")

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self.issuer = urls.parse_issuer(self.issuer or f"http://localhost:{self.port}")
        if self.is_data_dir_given:  # Assigning the default would mark it as given.
            self.data_dir = self.data_dir.expanduser()
        self.database_url = _from_file("database_url", self.database_url, self.database_url_file)
        self.secret_key = _from_file("secret_key", self.secret_key, self.secret_key_file)
        if self.secret_key is not None and len(self.secret_key.get_secret_value()) < 32:
            raise InputError("the secret key needs 32 characters or more; make one with `openssl rand -hex 32`")
        return self

    @property
    def is_data_dir_given(self) -> bool:
        return "data_dir" in self.model_fields_set

    @property
    def sqlite_file(self) -> Path:
        """The database, if no URL names another."""
        return self.data_dir / "authsrv.db"

    @cached_property
    def issuer_url(self) -> urls.Url:
        return urls.parse(self.issuer)


def _from_file(name: str, value: SecretStr | None, path: Path | None) -> SecretStr | None:
    """Return a secret setting, which may be given directly or in a file, but not both."""
    if path is None:
        return value
    if value is not None:
        raise InputError(f"{name} and {name}_file are both set; keep one")
    return SecretStr(text.decode_file(files.read(path)).strip())


def load(flags: Mapping[str, Any], config: Path | None = None) -> Settings:
    # Kubernetes sets AUTHSRV_PORT=tcp://... for a service that is named authsrv.
    if os.environ.get(f"{PREFIX}PORT", "").startswith("tcp://"):
        del os.environ[f"{PREFIX}PORT"]
    from_environment = _names_in_environment()
    from_file = {name: value for name, value in _read_config(config).items() if name not in from_environment}
    from_flags = {name: value for name, value in flags.items() if value is not None}
    try:
        return Settings(**(from_file | from_flags))
    except ValidationError as error:
        raise InputError(f"bad setting: {_describe_problems(error)}") from None


def _describe_problems(error: ValidationError) -> str:
    problems = []
    for problem in error.errors():
        if problem["loc"]:
            name = str(problem["loc"][0])
            problems.append(f"{name} ({PREFIX}{name.upper()}): {problem['msg']}")
        else:
            problems.append(problem["msg"])
    return "; ".join(problems).replace("Value error, ", "")


def _names_in_environment() -> set[str]:
    """Return the names of the AUTHSRV_* variables, spelt as settings. Refuse one that looks like a typo."""
    names = {key.upper().removeprefix(PREFIX) for key, value in os.environ.items() if key.startswith(PREFIX) and value}
    known = [name.upper() for name in Settings.model_fields]
    for name in sorted(names.difference(known)):
        if _NOT_SETTINGS.fullmatch(name):
            continue
        # A near miss is a typo that would leave a setting silently off. Anything else may be the operator's own.
        if hint := text.did_you_mean(name, known, cutoff=0.7):
            raise InputError(f"{PREFIX}{name} is not a setting.{hint.replace('mean ', f'mean {PREFIX}')}")
        log.warning("%s%s is not a setting, and is ignored.", PREFIX, name)
    return {name.lower() for name in names}


def _read_config(named_by_flag: Path | None) -> dict[str, Any]:
    path = config_file(named_by_flag)
    is_there = os.path.exists(path)  # Unlike Path.exists, it does not raise in a folder that we may not enter.
    if not (named_by_flag or os.environ.get(f"{PREFIX}CONFIG") or is_there):
        return {}
    values = {}
    for key, value in tomlfile.loads(files.read(path), str(path)).items():
        name = key.strip().lower().replace("-", "_").removeprefix(PREFIX.lower())
        if name not in Settings.model_fields:
            hint = " Settings stand at the top, under no [table]." if isinstance(value, dict) else ""
            if name in ("policy", "resource", "rule"):
                hint = " This looks like a file for `authsrv apply`; give it another name."
            raise InputError(f"{path}: {key} is not a setting.{hint or text.did_you_mean(name, Settings.model_fields)}")
        if name in values:
            raise InputError(f"{path}: {name} is set twice")
        values[name] = value
    return {name: value for name, value in values.items() if value != ""}
