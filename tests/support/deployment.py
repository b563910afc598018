"""A small MCP server and authorization server on loopback, correct in every way but those named in `faults`."""

import base64
import json
import secrets
import time
from email.utils import formatdate
from urllib.parse import parse_qsl, urlencode

from tests.support.processes import web_host

# The paths of the protected resource metadata (RFC 9728) and the authorization server metadata (RFC 8414).
PRM = "/.well-known/oauth-protected-resource/mcp"
ASM = "/.well-known/oauth-authorization-server"


def jwt_segment(value):
    return base64.urlsafe_b64encode(json.dumps(value).encode()).decode().rstrip("=")


class Deployment:
    def __init__(self, stack, *faults, tls=()):
        self.host = stack.enter_context(web_host(*tls))
        self.faults = faults
        self.origin = self.host.url
        self.url = f"{self.host.url}/mcp"
        self.valid_tokens = set()
        self.misaddressed_claims = {"aud": "https://other.test"}
        self.registered = 0  # The number of clients that have registered and not been deleted.
        self.resource = {"resource": self.url, "authorization_servers": [self.origin], "scopes_supported": ["read"]}
        self.server = {
            "issuer": self.origin,
            "response_types_supported": ["code"],
            "code_challenge_methods_supported": ["S256"],
            "token_endpoint_auth_methods_supported": ["none"],
            "client_id_metadata_document_supported": True,
            "authorization_response_iss_parameter_supported": True,
        }
        self.routes = {"/mcp": self.mcp, PRM: lambda _: (200, self.resource), ASM: lambda _: (200, self.server)}
        for name in ("authorization", "token", "registration", "revocation"):
            self.server[f"{name}_endpoint"] = f"{self.origin}/{name}"
            self.routes[f"/{name}"] = getattr(self, name)
        self.named = PRM  # The path that the challenge gives as `resource_metadata`, or None to give none.
        self.host.answers = self  # The host calls `answers.get(path, default)`, so `get` below receives every request.

    def get(self, path, _default):
        """Return the handler for a path. A route returns a status, a body and, optionally, headers."""

        def answer(request):
            body = request.rfile.read(int(request.headers["content-length"] or 0)).decode()
            request.body = body
            request.params = dict(parse_qsl(body or request.path.partition("?")[2]))
            route = self.routes.get(path, lambda _: (404, {}))
            status, document, *optional_headers = route(request)
            headers = self._default_headers(path)
            if optional_headers:
                headers |= optional_headers[0]
            if "clock-skew" in self.faults:
                request.date_time_string = lambda: formatdate(time.time() + 300, usegmt=True)
            body = document if isinstance(document, bytes) else json.dumps(document).encode()
            request.reply(status, body, **headers)

        return answer

    def _default_headers(self, path):
        if path == "/mcp" and "resource-cors" in self.faults:
            return {}
        if path == "/token" and "server-cors" in self.faults:
            return {}
        return {
            "access-control-allow-origin": "*",
            "access-control-allow-headers": "Authorization",
            "access-control-expose-headers": "WWW-Authenticate",
            "connection": "close",
        }

    def mcp(self, request):
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if request.command == "OPTIONS":
            return 204, b""
        if token in self.valid_tokens or (token and "forged-token" in self.faults and self.valid_tokens):
            if "token-accepted" in self.faults:
                return 421, {}
            if request.command == "GET" and "streams" in self.faults:
                request.rfile.read(1)  # Until the client gives up.
            return 200, b"", {"content_type": "text/event-stream"}
        if token and "made-up-token" in self.faults:
            return 503, {}
        if request.command == "HEAD" and "challenge-on-every-method" in self.faults:
            return 405, b""
        header = "x-amzn-remapped-www-authenticate" if "challenge" in self.faults else "www-authenticate"
        challenge = f'Bearer resource_metadata="{self.origin}{self.named}"' if self.named else "Bearer"
        return 401, b"", {header: challenge}

    def authorization(self, request):
        uri = request.params["redirect_uri"]
        is_registered = request.params["client_id"] == "registered"
        if "loopback-redirects" in self.faults and "127.0.0.1" in uri and not is_registered:
            return 403, b"Request blocked"
        if not is_registered or ("127.0.0.1" not in uri and "foreign-redirect" not in self.faults):
            return 400, {}
        callback = {"state": request.params["state"]}
        if "sign-in" in self.faults:
            callback["error"] = "access_denied"
        else:
            callback["code"] = "any-code"
        if "iss-returned" not in self.faults:
            callback["iss"] = self.server["issuer"]
        return 303, b"", {"location": f"{uri}?{urlencode(callback)}"}

    def token(self, request):
        old = request.params.get("refresh_token")
        if "code" not in request.params and old not in self.valid_tokens:
            return 400, {"error": "invalid_grant"}
        claims = self.misaddressed_claims if "audience" in self.faults else {"aud": self.resource["resource"]}
        segments = [jwt_segment({"alg": "ES256"}), jwt_segment(claims), secrets.token_hex(16)]
        issued = {"access_token": ".".join(segments)}
        if "refresh" not in self.faults:
            issued["refresh_token"] = "same" if "rotation" in self.faults else secrets.token_hex(8)
        self.valid_tokens = set(issued.values())
        return 200, issued

    def registration(self, request):
        client = {
            "client_id": "registered",
            "registration_client_uri": f"{self.origin}/registration",
            "registration_access_token": "t",
        }
        if request.command == "DELETE":
            self.registered -= 1
            return 200, client
        self.registered += 1
        return 201, client

    def revocation(self, request):
        token = request.params["token"]
        is_access_token = "." in token
        ignored = "revocation" in self.faults or ("revocation-delay" in self.faults and is_access_token)
        if not ignored:
            self.valid_tokens.discard(token)
        return 200, {}
