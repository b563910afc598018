"""Managing resources."""

from collections.abc import Mapping, Sequence
from dataclasses import field, fields, replace
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic.dataclasses import dataclass
from sqlalchemy import select, update
from sqlalchemy.orm import Session

from authsrv import resources
from authsrv.access import revocation
from authsrv.accounts import users
from authsrv.core.db.models import Grant, Resource
from authsrv.core.db.statements import insert_new
from authsrv.core.records import events
from authsrv.manage.effects import Effect, after_replacing, changing_policy
from authsrv.manage.inputs import STRICT, ask, resource_keys
from authsrv.protocol import policy, scopes, secret, text, urls
from authsrv.protocol.errors import InputError

MAX_URL_LENGTH = 512
# All of them may go into one token, which must stay under 8 KiB.
MAX_SCOPE_CHARACTERS = 1500


@dataclass(frozen=True, config=STRICT)
class NewResource:
    url: Annotated[str, ask("URL", "The one that clients connect to, such as https://notes.example.com/mcp.")]
    scopes: Annotated[Mapping[str, str], ask("Scopes", "Such as: notes:read = Read your notes")] = field(
        default_factory=dict
    )
    default_scopes: Annotated[
        Sequence[str], ask("Default scopes", "Ticked when a client names none; all if empty.")
    ] = ()
    groups: Annotated[Sequence[str], ask("Only for users in these groups")] = ()
    scope_groups: Annotated[
        Mapping[str, Sequence[str]], ask("Scopes that need a group", "Such as: notes:write = editors, admins")
    ] = field(default_factory=dict)
    default_verdict: Annotated[
        str | None,
        Field(title="Default verdict", description="Empty for the server's.", examples=list(policy.VERDICTS)),
    ] = None
    is_default: Annotated[bool, ask("Assume this resource when a client names none")] = False
    algorithm: Annotated[
        Literal["ES256", "RS256"], ask("Signing algorithm", "RS256 is for verifiers without ES256.")
    ] = "ES256"
    second_factor: Annotated[bool, ask("Require a passkey or second factor")] = False
    require_dpop: Annotated[bool, ask("Require DPoP", "Few MCP clients can do it yet.")] = False
    personal_tokens: Annotated[bool, ask("Let users make personal access tokens for it")] = False
    exchanges: Annotated[
        Mapping[str, Sequence[str]],
        ask("It may call these resources for its users", "With these scopes: https://mail.example.com/mcp = mail:read"),
    ] = field(default_factory=dict)


def check(wanted: NewResource) -> dict[str, Any]:
    """The columns that it sets."""
    url = wanted.url.strip()
    urls.parse_server(url, "a resource")
    if len(url) > MAX_URL_LENGTH:
        raise InputError(f"a resource's URL may have at most {MAX_URL_LENGTH} characters")
    limited = {name.strip(): users.check_groups(groups) for name, groups in wanted.scope_groups.items()}
    for name in (name for name, groups in limited.items() if not groups):
        raise InputError(f"name the groups that may have the scope {name}")
    defaults = scopes.typed(wanted.default_scopes)
    if wanted.require_dpop and wanted.personal_tokens:
        raise InputError("a personal access token cannot do DPoP, so a resource cannot have both")
    return {
        "url": url,
        "scopes": _check_scopes(wanted.scopes, [*defaults, *limited]),
        "default_scopes": defaults,
        "groups": users.check_groups(wanted.groups),
        "scope_groups": limited,
        "default_verdict": policy.parse_verdict(wanted.default_verdict) if wanted.default_verdict else None,
        "is_default": wanted.is_default,
        "algorithm": wanted.algorithm,
        "second_factor": wanted.second_factor,
        "require_dpop": wanted.require_dpop,
        "personal_tokens": wanted.personal_tokens,
        "exchanges": {
            resource_keys([target])[0]: [scopes.check_name(one) for one in scopes.typed(names)]
            for target, names in wanted.exchanges.items()
        },
    }


def add(db: Session, actor: str, wanted: NewResource) -> tuple[Resource, str]:
    """Returns the resource and its secret, which is not stored."""
    values, resource_secret = check(wanted), secret.new(resources.SECRET_PREFIX)
    url = values.pop("url")
    if wanted.is_default:
        db.execute(update(Resource).values(is_default=False))
    if not insert_new(
        db, Resource, url=url, key=urls.resource_key(url), secret_digest=secret.digest(resource_secret), **values
    ):
        raise InputError(f"that resource is already registered, as {resources.named(db, url).url}")
    events.audit(db, actor, "resource.add", url, **{name: value for name, value in values.items() if value})
    return resources.named(db, url), resource_secret


def as_wanted(resource: Resource) -> NewResource:
    return NewResource(**{one.name: getattr(resource, one.name) for one in fields(NewResource)})


def store(db: Session, actor: str, resource: Resource, wanted: NewResource) -> Effect:
    """For use within `changing_policy`. The URL stays as it was spelt, since it is every token's audience."""
    changes = {
        name: value for name, value in check(wanted).items() if name != "url" and getattr(resource, name) != value
    }
    if changes.get("is_default"):
        db.execute(update(Resource).values(is_default=False))
    for name, value in changes.items():
        setattr(resource, name, value)
    if changes:
        events.audit(db, actor, "resource.change", resource.url, **changes)
    if changes.get("require_dpop"):
        revocation.renew_tokens_of(db, Grant.resource_id == resource.id)
    if "exchanges" in changes:  # What is still listed is simply exchanged again.
        exchanged = Grant.parent_id.in_(select(Grant.id).where(Grant.resource_id == resource.id).correlate(None))
        return Effect.of(revocation.revoke_grants(db, actor, "the exchanges of its MCP server were changed", exchanged))
    return Effect()


def change(db: Session, actor: str, url: str, **changes: Any) -> Effect:
    with changing_policy(db, actor) as effect:
        resource = resources.named(db, url)
        had = list(resource.scopes)
        effect.add(store(db, actor, resource, replace(as_wanted(resource), **changes)))
    if dropped := [name for name in had if name not in resource.scopes]:
        effect.notes.append(f"It no longer has {', '.join(dropped)}: the scopes that you give replace the old ones.")
    return effect


def _check_scopes(described: Mapping[str, str], mentioned: Sequence[str]) -> dict[str, str]:
    known = {
        scopes.check_name(name.strip()): text.clean(words)
        for names, words in described.items()
        for name in names.strip(", ").split(",")
    }
    for name in known.keys() & scopes.IDENTITY:
        raise InputError(f"{name} is a scope of OpenID Connect; give yours a prefix, as in notes:{name}")
    if len(" ".join(known)) > MAX_SCOPE_CHARACTERS:
        raise InputError(f"a resource's scope names may come to at most {MAX_SCOPE_CHARACTERS:,} characters")
    for name in mentioned:
        if name not in known:
            raise InputError(f"{name!r} is not one of the resource's scopes.{text.did_you_mean(name, known)}")
    return known


def rotate_secret(db: Session, actor: str, url: str, *, revoke: bool = False) -> tuple[str, Effect]:
    resource, resource_secret = resources.named(db, url), secret.new(resources.SECRET_PREFIX)
    resource.secret_digest = secret.digest(resource_secret)
    events.audit(db, actor, "resource.secret", resource.url)
    exchanged = Grant.parent_id.in_(select(Grant.id).where(Grant.resource_id == resource.id).correlate(None))
    return resource_secret, after_replacing(db, actor, "secret", exchanged, revoke=revoke)


def remove(db: Session, actor: str, url: str) -> Effect:
    resource = resources.named(db, url)
    ended = revocation.revoke_grants(db, actor, "the MCP server was removed", Grant.resource_id == resource.id)
    events.audit(db, actor, "resource.remove", resource.url)
    db.flush()
    db.delete(resource)
    return Effect.of(ended)
