"""What differs between well-known identity providers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ProviderPreset:
    label: str = ""
    issuer: str = "{}"
    """A format string. The tenant or host that an operator may give instead of a URL goes in place of `{}`."""
    scopes: tuple[str, ...] = ("openid", "profile", "email")
    api_url: str = ""
    open_to_all: bool = False
    """Whether anyone in the world can have an account there."""
    groups_claim: str = "groups"
    scim_claim: str = "sub"
    """The claim that a provisioned user's `externalId` matches."""
    has_userinfo: bool = True
    """Whether userinfo can tell us more than the ID token."""
    selects_accounts: bool = False
    """Whether it takes `prompt=select_account`."""
    sends_logout: bool = True
    """Whether it may send back-channel logout messages."""


PRESETS = {
    "oidc": ProviderPreset(),
    "google": ProviderPreset(
        label="Google",
        issuer="https://accounts.google.com",
        open_to_all=True,
        has_userinfo=False,
        selects_accounts=True,
        sends_logout=False,
    ),
    "entra": ProviderPreset(
        label="Microsoft",
        issuer="https://login.microsoftonline.com/{}/v2.0",
        scopes=("openid", "profile", "email", "User.Read"),
        api_url="https://graph.microsoft.com/v1.0",
        scim_claim="oid",  # Its `sub` differs for each app, and provisioning cannot send it.
        has_userinfo=False,
        selects_accounts=True,
        sends_logout=False,
    ),
    "okta": ProviderPreset(
        label="Okta", issuer="https://{}", scopes=("openid", "profile", "email", "groups"), sends_logout=False
    ),
    "keycloak": ProviderPreset(label="Keycloak"),
    "authentik": ProviderPreset(label="authentik"),
    "zitadel": ProviderPreset(label="ZITADEL", issuer="https://{}", groups_claim="urn:zitadel:iam:org:project:roles"),
    "auth0": ProviderPreset(label="Auth0", issuer="https://{}"),
    "adfs": ProviderPreset(
        label="AD FS",
        issuer="https://{}/adfs",
        scopes=("openid", "profile", "email", "allatclaims"),
        has_userinfo=False,
        sends_logout=False,
    ),
    "github": ProviderPreset(
        label="GitHub",
        issuer="https://github.com",
        scopes=("read:org", "user:email"),
        api_url="https://api.github.com",
        open_to_all=True,
        selects_accounts=True,
        sends_logout=False,
    ),
}
