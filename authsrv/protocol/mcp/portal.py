"""What the authorization server tells the portal, which runs in the same process."""

from dataclasses import dataclass, field

from authsrv.protocol import short_names

PATH = f"/{short_names.ALL}/mcp"
"""Beneath the issuer."""
HEADER = b"x-authsrv-portal"
"""It marks the portal's requests to its members. Anyone can send it, so no access depends on it."""


@dataclass(frozen=True)
class MemberListing:
    """One member, as it is for every user."""

    resource_id: str
    short_name: str
    url: str
    label: str
    is_served: bool
    """By the built-in proxy. Any other member has a guard of its own, and is called at its URL."""
    allow_private: bool


@dataclass(frozen=True)
class MemberToken:
    """What one grant of the portal has at a member that its user has ticked."""

    resource_id: str
    token: str = field(default="", repr=False)
    problem: str = ""
    """Why there is no token, in a sentence for the user."""
    awaits_review: bool = False


@dataclass(frozen=True)
class MemberTokens:
    tokens: list[MemberToken]
    settings_url: str
    """The page where the user ticks members, and gives scopes."""
    good_for: float
    """In seconds."""
    ends_with: tuple[str, ...]
    """When one of these ids is on the revocation list, the portal must ask again."""


@dataclass(frozen=True)
class StoredSession:
    """A session that the portal has opened at a legacy member, for one client."""

    session_id: str = field(repr=False)
    version: str
    capabilities: list[str]
    """The member's, as dotted paths such as `resources.subscribe`."""
