"""A small MCP server and authorization server on loopback, sound in every way but those named in `faults`."""

import base64
import json
import secrets
import time
from email.utils import formatdate
from urllib.parse import parse_qsl, urlencode

from tests.support.processes import web_host

PRM = "/.well-known/oauth-protected-resource/mcp"
ASM = "/.well-known/oauth-authorization-server"


def part(value):
    return base64.urlsafe_b64encode(json.dumps(value).encode()).decode().rstrip("=")


class Deployment:
    def __init__(self, stack, *faults, tls=()):
        self.host = stack.enter_context(web_host(*tls))
        self.faults = faults
        self.origin = self.host.url
        self.url = f"{self.host.url}/mcp"
        self.live = set()
        self.registered = 0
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
        self.named = PRM
        self.host.answers = self

    def get(self, path, _):
        def answer(request):
            body = request.rfile.read(int(request.headers["content-length"] or 0)).decode()
            request.params = dict(parse_qsl(body or request.path.partition("?")[2]))
            status, document, *more = self.routes.get(path, lambda _: (404, {}))(request)
            headers = {"access-control-allow-origin": "*", "access-control-allow-headers": "Authorization"}
            headers |= {"access-control-expose-headers": "WWW-Authenticate", "connection": "close"}
            if ("resource-cors" if path == "/mcp" else "server-cors" if path == "/token" else "") in self.faults:
                headers = {}
            if "clock-skew" in self.faults:
                request.date_time_string = lambda: formatdate(time.time() + 300, usegmt=True)
            body = document if isinstance(document, bytes) else json.dumps(document).encode()
            request.reply(status, body, **headers | (more[0] if more else {}))

        return answer

    def mcp(self, request):
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if request.command == "OPTIONS":
            return 204, b""
        if token in self.live or (token and "forged-token" in self.faults and self.live):
            if "token-accepted" in self.faults:
                return 421, {}
            if request.command == "GET" and "streams" in self.faults:
                request.rfile.read(1)  # Until the client gives up.
            return 200, b"", {"content_type": "text/event-stream"}
        if request.command == "HEAD" and "challenge-on-every-method" in self.faults:
            return 405, b""
        header = "x-amzn-remapped-www-authenticate" if "challenge" in self.faults else "www-authenticate"
        return 401, b"", {header: f'Bearer resource_metadata="{self.origin}{self.named}"' if self.named else "Bearer"}

    def authorization(self, request):
        uri = request.params["redirect_uri"]
        known = request.params["client_id"] == "registered"
        if "loopback-redirects" in self.faults and "127.0.0.1" in uri and not known:
            return 403, b"Request blocked"
        if not known or ("127.0.0.1" not in uri and "foreign-redirect" not in self.faults):
            return 400, {}
        back = {"state": request.params["state"], "error" if "sign-in" in self.faults else "code": "access_denied"}
        back |= {} if "iss-returned" in self.faults else {"iss": self.server["issuer"]}
        return 303, b"", {"location": f"{uri}?{urlencode(back)}"}

    def token(self, request):
        old = request.params.get("refresh_token")
        if "code" not in request.params and old not in self.live:
            return 400, {"error": "invalid_grant"}
        audience = "https://other.test" if "audience" in self.faults else self.resource["resource"]
        issued = {"access_token": f"{part({'alg': 'ES256'})}.{part({'aud': audience})}.{secrets.token_hex(16)}"}
        if "refresh" not in self.faults:
            issued["refresh_token"] = "same" if "rotation" in self.faults else secrets.token_hex(8)
        self.live = set(issued.values())
        return 200, issued

    def registration(self, request):
        self.registered += -1 if request.command == "DELETE" else 1
        managed = {"registration_client_uri": f"{self.origin}/registration", "registration_access_token": "t"}
        return 200 if request.command == "DELETE" else 201, {"client_id": "registered"} | managed

    def revocation(self, request):
        token = request.params["token"]
        if "revocation" not in self.faults and not ("revocation-delay" in self.faults and "." in token):
            self.live.discard(token)
        return 200, {}
