"""The redirect back to the client. A Callback exists only for a redirect that the client registered."""

from dataclasses import dataclass

from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.oauth import redirects
from authsrv.server.core.db.models import Client


@dataclass(frozen=True)
class Callback:
    issuer: str
    redirect: redirects.Redirect
    state: str | None

    @classmethod
    def registered_for(cls, issuer: str, client: Client, sent: str | None, state: str | None) -> "Callback":
        """Match the redirect_uri that was sent against the client's registered ones, or refuse."""
        registered = [redirects.parse(uri) for uri in client.redirect_uris]
        problem = "it is not one that the app registered"
        if sent is None:
            if len(registered) == 1:
                return cls(issuer, registered[0], state)
            problem = "it is missing, and the app did not register exactly one"
        else:
            try:
                redirect = redirects.parse(sent)
                if any(redirects.matches(known, redirect) for known in registered):
                    return cls(issuer, redirect, state)
            except InputError as error:
                problem = str(error)
        raise Refusal(
            "invalid_request",
            f"The app's redirect_uri cannot be used: {problem}.",
            reason="redirect mismatch",
            remedy="The client must register this redirect exactly; only a loopback port may differ.",
            sent=sent or "",
            expected=" ".join(client.redirect_uris),
        )

    def url(self, **params: str) -> str:
        # RFC 9207: with `iss` on every response, a client of several servers can tell which one answered.
        params["iss"] = self.issuer
        if self.state:
            params["state"] = self.state
        return redirects.with_params(self.redirect.uri, params)


@dataclass(eq=False)
class ReturnableRefusal(Exception):
    """A refusal that may be sent back to the client, because its redirect is known to be good.

    It wraps a Refusal and is not one, so `except Refusal` lets it pass.
    """

    callback: Callback
    refusal: Refusal
    redirect_at_once: bool
    """If not, the user is shown a link. Anyone can register a redirect, so it takes trust, or the user's own answer."""

    @property
    def url(self) -> str:
        return self.callback.url(**self.refusal.public())

    def url_with(self, reference: str | None) -> str:
        """The user may see no page of ours, so the app must be able to show the reference."""
        params = self.refusal.public()
        if reference:
            params["error_description"] += f" Reference: {reference}"
        return self.callback.url(**params)
