"""How a resource proves itself: with its secret, sent as a client would send one, or as a bearer token."""

from dataclasses import dataclass

from authlib.oauth2.rfc6749.util import extract_basic_authorization
from sqlalchemy.orm import Session

from authsrv.protocol import urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.oauth.params import Params
from authsrv.server import resources
from authsrv.server.clients import credentials
from authsrv.server.core.db.models import Resource
from authsrv.server.resources import built_in


@dataclass(frozen=True)
class ResourceSecret:
    url: str | None
    """The resource that the request says it is, if it says."""
    unverified_secret: str


def parse(params: Params, authorization: str | None) -> ResourceSecret | None:
    """Read the secret from the request. None if what it holds does not have the form of a resource's secret."""
    scheme, _, token = (authorization or "").partition(" ")
    name, password = extract_basic_authorization({"Authorization": authorization or ""})
    if password:
        # `curl -u URL:SECRET` does not encode the URL's own colons.
        url, _, password = f"{name}:{password}".rpartition(":")
        offered = ResourceSecret(url, password)
    elif scheme.lower() == "bearer":
        offered = ResourceSecret(None, token.strip())
    else:
        offered = ResourceSecret(params.get("client_id"), params.get("client_secret") or "")
    return offered if offered.unverified_secret.startswith(resources.SECRET_PREFIX) else None


def is_built_in(offered: ResourceSecret | None) -> bool:
    """Whether it comes from the proxy in this process."""
    return offered is not None and built_in.key_for_secret(offered.unverified_secret) is not None


def _by_secret(db: Session, unverified_secret: str) -> Resource | None:
    if key := built_in.key_for_secret(unverified_secret):
        return resources.lookup(db, key)
    return resources.by_secret(db, unverified_secret)


def authenticate(db: Session, offered: ResourceSecret | None) -> Resource:
    resource = _by_secret(db, offered.unverified_secret) if offered else None
    try:
        if offered and resource and (not offered.url or urls.resource_key(offered.url) == resource.key):
            return resource
    except InputError:
        pass
    raise credentials.unauthenticated(
        "The resource's secret is wrong.",
        reason="wrong resource secret",
        remedy="Give the MCP server the secret that was shown when its resource was added.",
    )
