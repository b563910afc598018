"""An identity provider as a server to call. It stands apart so that commands which call none need not import httpx."""

from authsrv.outbound.oauth_client import RemoteServer
from authsrv.server.core.db.models import Provider


def remote_server(provider: Provider) -> RemoteServer:
    return RemoteServer(provider.label, "identity provider", provider.allow_private)
