"""Grant types. Each finds the grant that a request speaks of; the token endpoint does all that they share."""

from authsrv.oauth.grant_types import (
    assertions,
    authorization_code,
    client_credentials,
    device_code,
    personal_token,
    refresh_token,
    token_exchange,
)
from authsrv.oauth.grant_types.redemption import Finder
from authsrv.protocol import grant_types

GRANT_TYPES: dict[str, Finder] = {
    grant_types.CODE: authorization_code.find,
    grant_types.REFRESH: refresh_token.find,
    grant_types.MACHINE: client_credentials.find,
    grant_types.DEVICE: device_code.find,
    grant_types.JWT_BEARER: assertions.find,
    grant_types.JWT_DPOP: assertions.find,
    grant_types.EXCHANGE: token_exchange.find,
    grant_types.PERSONAL: personal_token.find,
}
