"""What differs between well-known identity providers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Preset:
    label: str = ""
    issuer: str = "{}"
    """A format string. The tenant or host that an operator may give instead of a URL goes in place of `{}`."""
    scopes: tuple[str, ...] = ("openid", "profile", "email")
    api_url: str = ""
    open_to_all: bool = False
    """Whether anyone in the world can have an account there."""


PRESETS = {
    "oidc": Preset(),
    "google": Preset(label="Google", issuer="https://accounts.google.com", open_to_all=True),
    "entra": Preset(
        label="Microsoft",
        issuer="https://login.microsoftonline.com/{}/v2.0",
        scopes=("openid", "profile", "email", "User.Read"),
        api_url="https://graph.microsoft.com/v1.0",
    ),
    "okta": Preset(label="Okta", issuer="https://{}", scopes=("openid", "profile", "email", "groups")),
    "keycloak": Preset(label="Keycloak"),
    "github": Preset(
        label="GitHub",
        issuer="https://github.com",
        scopes=("read:org", "user:email"),
        api_url="https://api.github.com",
        open_to_all=True,
    ),
}
