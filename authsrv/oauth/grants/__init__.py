"""Grant types. Each finds the grant that a request speaks of; the token endpoint does all that they share."""

from authsrv.oauth.grants import client_credentials, code, refresh
from authsrv.oauth.grants.claim import Finder

GRANT_TYPES: dict[str, Finder] = {
    "authorization_code": code.find,
    "refresh_token": refresh.find,
    "client_credentials": client_credentials.find,
}
