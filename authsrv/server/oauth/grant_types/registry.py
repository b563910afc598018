"""Every grant type that the token endpoint serves. The first that claims a request gets it."""

from pkgutil import resolve_name

from authsrv.server.oauth.grant_types.base import GrantType

# Each is a module in this package, and the class in it.
NAMES = [
    "authorization_code:AuthorizationCode",
    "refresh_token:RefreshGrant",
    "client_credentials:ClientCredentials",
    "device_code:DeviceCode",
    "id_jag:IdJag",
    "workload:WorkloadIdentity",
    "token_exchange:TokenExchange",
    "personal_token:PersonalToken",
]

GRANT_TYPES: list[type[GrantType]] = [resolve_name(f"authsrv.server.oauth.grant_types.{name}") for name in NAMES]
