"""The resources whose proxy runs in this very process.

Nothing of this is stored. So the proxy's secrets never leave the process, and no row can ever name a command.
"""

from dataclasses import dataclass

from authsrv.protocol import secret, urls
from authsrv.server import resources


@dataclass(frozen=True)
class ShownUpstream:
    """What the console shows."""

    url: str = ""
    command: str = ""
    variables: tuple[str, ...] = ()
    is_shared: bool = False
    is_confined: bool = False
    shared_paths: tuple[str, ...] = ()
    """What all users of the command can change."""


_secrets_by_key: dict[str, str] = {}
_keys_by_secret_digest: dict[str, str] = {}
upstreams_by_key: dict[str, ShownUpstream] = {}
"""Those of the file or the command line."""


def secret_for(resource_url: str) -> str:
    """It works beside the resource's stored secret, and only in this process."""
    key = urls.resource_key(resource_url)
    if key not in _secrets_by_key:
        _secrets_by_key[key] = secret.new(resources.SECRET_PREFIX)
        _keys_by_secret_digest[secret.digest(_secrets_by_key[key])] = key
    return _secrets_by_key[key]


def key_for_secret(unverified_secret: str) -> str | None:
    return _keys_by_secret_digest.get(secret.digest(unverified_secret))
