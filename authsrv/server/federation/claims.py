"""Reading a person's profile from an OpenID Connect provider's claims, which have already been verified."""

import json
import unicodedata

from authsrv import clock
from authsrv.protocol import text
from authsrv.protocol.oauth import jwt
from authsrv.server.core.db.models import Provider
from authsrv.server.federation import profile
from authsrv.server.federation.profile import Profile

# AD FS names a person only by the last two.
_NAME_CLAIMS = ("preferred_username", "nickname", "upn", "unique_name")
_MAX_DROPPED_NAMED = 5


def merge(id_claims: jwt.Claims, extra_claims: jwt.Claims) -> jwt.Claims:
    """Combine the two sets of claims, preferring the ID token's."""
    merged = extra_claims | id_claims
    # Both email claims must come from one source, or `email_verified` could vouch for a different address.
    email_source = id_claims
    if "email_verified" not in id_claims and "email" in extra_claims:
        email_source = extra_claims
    merged["email"] = email_source.get("email")
    merged["email_verified"] = email_source.get("email_verified")
    return merged


def read_profile(provider: Provider, claims: jwt.Claims) -> Profile:
    ignored: list[str] = []
    email = _verified_email(provider, claims, ignored)
    names = (_string(claims.get(name)) for name in _NAME_CLAIMS)
    groups_claim = jwt.lookup(claims, provider.groups_claim)
    return Profile(
        subject=claims["sub"],
        username=next(filter(None, names), ""),
        display_name=_string(claims.get("name")),
        email=email,
        domains=_verified_domains(provider, claims, email),
        groups=_groups(provider, groups_claim, ignored),
        has_groups_claim=groups_claim is not None,
        external_id=_external_id(provider, claims),
        signed_in_at=_signed_in_at(provider, claims),
        strong="mfa" in _as_list(claims.get("amr")),
        session_id=_string(claims.get("sid")) or None,
        passed_claims=profile.claims_to_pass(provider, claims, ignored),
        ignored=ignored,
        claims={name: value for name, value in claims.items() if value is not None},
    )


def _verified_email(provider: Provider, claims: jwt.Claims, ignored: list[str]) -> str | None:
    # Entra has no `email_verified`, and a tenant's admin can write any address. Its `xms_edov` claim says that the
    # tenant owns the address's domain. Entra may write true as "1", and Cognito and Apple as "true".
    name, true_as_string = ("xms_edov", "1") if provider.preset == "entra" else ("email_verified", "true")
    email = _string(claims.get("email"))
    verified = claims.get(name)
    if not email:
        return None
    if verified is not True and verified != true_as_string:
        ignored.append(f"the address is not verified: {name} is {'absent' if verified is None else _shown(verified)}")
        return None
    usable = profile.usable_email(email)
    if usable is None:
        ignored.append(f"the email claim {_shown(email)} is not an address")
    return usable


def _verified_domains(provider: Provider, claims: jwt.Claims, email: str | None) -> list[str]:
    if email is None:
        return []
    # A private Google account may keep a company's address after its owner leaves. Only `hd` shows that it is managed.
    domain = profile.domain_of(_string(claims.get("hd")) if provider.preset == "google" else email)
    return [domain] if domain else []


def _groups(provider: Provider, claim: object, ignored: list[str]) -> list[str]:
    """Read one name, a list of them, or an object whose keys are the names, as ZITADEL sends."""
    groups = []
    dropped = []
    for value in list(claim) if isinstance(claim, dict) else _as_list(claim):
        if isinstance(value, str) and not any(unicodedata.category(char) in ("Cc", "Cs") for char in value):
            groups.append(profile.group_name(provider.preset, value))
        else:
            dropped.append(value)
    if dropped:
        examples = ", ".join(map(_shown, dropped[:_MAX_DROPPED_NAMED]))
        count = text.count(len(dropped), "value")
        ignored.append(f"dropped {count} of the claim {provider.groups_claim}, for not being a name: {examples}")
    return groups


def _external_id(provider: Provider, claims: jwt.Claims) -> str | None:
    value = _string(jwt.lookup(claims, profile.scim_claim(provider)))
    return value if 0 < len(value) <= 512 and value.isprintable() else None


def _signed_in_at(provider: Provider, claims: jwt.Claims) -> float:
    # Google cannot be made to ask for the password again, so every return from it counts as a new sign-in.
    if provider.preset == "google":
        return clock.now()
    auth_time = claims.get("auth_time")
    if not isinstance(auth_time, int | float):
        return 0
    return max(0, min(clock.now(), auth_time))


def _string(claim: object) -> str:
    return claim if isinstance(claim, str) else ""


def _as_list(claim: object) -> list[object]:
    if claim is None:
        return []
    return claim if isinstance(claim, list) else [claim]


def _shown(value: object) -> str:
    return text.clean(json.dumps(value), 60)
