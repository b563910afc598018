"""The names of grant types, as requests send them and as admins type them."""

from authsrv.protocol import text
from authsrv.protocol.errors import InputError

CODE = "authorization_code"
REFRESH = "refresh_token"
CLIENT_CREDENTIALS = "client_credentials"
DEVICE = "urn:ietf:params:oauth:grant-type:device_code"
JWT_BEARER = "urn:ietf:params:oauth:grant-type:jwt-bearer"
JWT_DPOP = "urn:ietf:params:oauth:grant-type:jwt-dpop"
EXCHANGE = "urn:ietf:params:oauth:grant-type:token-exchange"
PERSONAL = "urn:authsrv:grant-type:personal-access-token"

ACCESS_TOKEN = "urn:ietf:params:oauth:token-type:access_token"
"""The token type in a token exchange."""
PERSONAL_PREFIX = "authsrv_pat_"
"""What every personal access token starts with."""
PERSONAL_CLIENT_ID = "0" * 24
"""All personal access tokens share one built-in client, which an admin can disable or deny like any other."""
COMMAND_LINE_CLIENT_ID = "0" * 23 + "1"
"""The built-in client of the tokens that `authsrv token --user` prints. It has no grant type."""

SHORT = {
    CODE: CODE,
    REFRESH: REFRESH,
    CLIENT_CREDENTIALS: CLIENT_CREDENTIALS,
    DEVICE: "device_code",
    JWT_BEARER: "id_jag",
}
"""The grant types that an admin can give a client, each with the name that an admin types."""


def parse(typed: str, *allowed: str) -> str:
    """Turn what an admin typed into one of the allowed grant types."""
    name = typed.strip().lower()
    if name not in SHORT:
        name = name.replace("-", "_")
    aliases = {SHORT[grant_type]: grant_type for grant_type in allowed} | {"device": DEVICE, "jwt_bearer": JWT_BEARER}
    if aliases.get(name, name) not in allowed:
        names = [SHORT[grant_type] for grant_type in allowed]
        raise InputError(
            f"{typed!r} is not a grant type here; choose from {', '.join(names)}.{text.did_you_mean(name, names)}"
        )
    return aliases.get(name, name)
