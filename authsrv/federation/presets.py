"""What differs between well-known identity providers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Preset:
    label: str = ""
    issuer: str = "{}"
    """With a place for what an operator may give instead of a URL: a tenant or a host."""
    scopes: tuple[str, ...] = ("openid", "profile", "email")
    api_url: str = ""
    open_to_all: bool = False
    """Anyone in the world can have an account there."""


PRESETS = {
    "oidc": Preset(),
    "google": Preset("Google", "https://accounts.google.com", open_to_all=True),
    "entra": Preset(
        "Microsoft",
        "https://login.microsoftonline.com/{}/v2.0",
        ("openid", "profile", "email", "User.Read"),
        "https://graph.microsoft.com/v1.0",
    ),
    "okta": Preset("Okta", "https://{}", ("openid", "profile", "email", "groups")),
    "keycloak": Preset("Keycloak"),
    "github": Preset("GitHub", "https://github.com", ("read:org", "user:email"), "https://api.github.com", True),
}
