"""Endpoints and quirks of well-known services. All of them take the client secret in the request body."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ServicePreset:
    label: str = ""
    authorize_url: str = ""
    token_url: str = ""
    revoke_url: str = ""
    refresh_scopes: tuple[str, ...] = ()
    """Scopes that we add to every request, because the service issues no refresh token without them."""
    scope_separator: str = " "
    takes_json: bool = False
    """Whether the token endpoint takes JSON instead of a form."""


_MICROSOFT = "https://login.microsoftonline.com/{tenant}/oauth2/v2.0"
PRESETS = {
    "oauth": ServicePreset(),
    "github": ServicePreset(
        label="GitHub",
        authorize_url="https://github.com/login/oauth/authorize",
        token_url="https://github.com/login/oauth/access_token",
        revoke_url="https://api.github.com/applications/{client_id}/token",
    ),
    # Google gives a refresh token only for offline access, and only when it shows its consent page.
    "google": ServicePreset(
        label="Google",
        authorize_url="https://accounts.google.com/o/oauth2/v2/auth?access_type=offline&prompt=consent",
        token_url="https://oauth2.googleapis.com/token",
        revoke_url="https://oauth2.googleapis.com/revoke",
    ),
    "microsoft": ServicePreset(
        label="Microsoft",
        authorize_url=f"{_MICROSOFT}/authorize",
        token_url=f"{_MICROSOFT}/token",
        refresh_scopes=("offline_access",),
    ),
    # These endpoints issue the user's own token. Slack's usual OAuth endpoints would issue a bot's token.
    "slack": ServicePreset(
        label="Slack",
        authorize_url="https://slack.com/oauth/v2_user/authorize",
        token_url="https://slack.com/api/oauth.v2.user.access",
        revoke_url="https://slack.com/api/auth.revoke",
        scope_separator=",",
    ),
    "atlassian": ServicePreset(
        label="Atlassian",
        authorize_url="https://auth.atlassian.com/authorize?audience=api.atlassian.com&prompt=consent",
        token_url="https://auth.atlassian.com/oauth/token",
        refresh_scopes=("offline_access",),
        takes_json=True,
    ),
}
