"""Every grant type that the token endpoint serves. The first that claims a request gets it."""

from authsrv.oauth.grant_types import (
    authorization_code,
    client_credentials,
    device_code,
    id_jag,
    personal_token,
    refresh_token,
    token_exchange,
    workload,
)
from authsrv.oauth.grant_types.base import GrantType

GRANT_TYPES: list[type[GrantType]] = [
    authorization_code.AuthorizationCode,
    refresh_token.RefreshToken,
    client_credentials.ClientCredentials,
    device_code.DeviceCode,
    id_jag.IdJag,
    workload.WorkloadIdentity,
    token_exchange.TokenExchange,
    personal_token.PersonalToken,
]
