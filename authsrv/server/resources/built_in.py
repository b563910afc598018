"""The resources whose proxy runs in this very process, by `authsrv share` or `authsrv serve --proxy`.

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


_keys_by_secret_digest: dict[str, str] = {}
upstreams_by_key: dict[str, ShownUpstream] = {}


def new_secret(resource_url: str) -> str:
    """It works beside the resource's stored secret, and only in this process."""
    new = secret.new(resources.SECRET_PREFIX)
    _keys_by_secret_digest[secret.digest(new)] = urls.resource_key(resource_url)
    return new


def key_for_secret(unverified_secret: str) -> str | None:
    return _keys_by_secret_digest.get(secret.digest(unverified_secret))
