"""Resources: the MCP servers that tokens are issued for."""

from collections.abc import Mapping, Sequence
from dataclasses import field, fields, replace
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic.dataclasses import dataclass
from sqlalchemy import select, update
from sqlalchemy.orm import Session

from authsrv.protocol import secret, text, urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import tool_rules
from authsrv.protocol.oauth import policy, scopes
from authsrv.protocol.oauth.policy import Verdict
from authsrv.server import resources
from authsrv.server.access import reconcile
from authsrv.server.accounts import users
from authsrv.server.clients import rulebook
from authsrv.server.core.db import versions
from authsrv.server.core.db.models import Resource, Service, Tool
from authsrv.server.core.db.statements import insert_new
from authsrv.server.core.protections import PROTECTS, Protects
from authsrv.server.core.records import differences
from authsrv.server.core.records.differences import Difference
from authsrv.server.manage.base import inputs, leaks, listing
from authsrv.server.manage.base.effects import Outcome
from authsrv.server.manage.base.inputs import GROUPS, RARE, STRICT, Flag, Form, ask, target
from authsrv.server.manage.base.kind import Kind, Section
from authsrv.server.manage.base.listing import Listing, Moment, Page, Search, View
from authsrv.server.manage.base.operation import Operation
from authsrv.server.manage.people import groups, own_login
from authsrv.server.manage.servers import resource_moves, tool_effects
from authsrv.server.resources import built_in
from authsrv.server.tools import rulebooks

TOOL_CHANGES = ("accept", "review")
MAX_URL_LENGTH = 512
# All of them may go into one token, which must stay under 8 KiB.
MAX_SCOPE_CHARACTERS = 1500


def _parse_scope_flags(items: list[str]) -> dict[str, str]:
    return {name: words for name, _, words in (item.partition("=") for item in items)}


def _parse_exchange_flags(items: list[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for item in items:
        url, _, scope = item.partition("=")
        found.setdefault(url, []).append(scope)
    return found


def _is_stricter_than_the_servers(db: Session, stored: "NewResource") -> bool:
    return policy.VERDICTS.index(stored.default_verdict) > policy.VERDICTS.index(rulebook.load(db).options.default)


@dataclass(frozen=True, config=STRICT)
class NewResource:
    url: Annotated[str, ask("URL", "The one that clients connect to, such as https://notes.example.com/mcp.")]
    name: Annotated[str, ask("Name", "Users see it at consent, and in their list of servers.")] = field(
        default="", kw_only=True
    )
    description: Annotated[str, ask("Description", "One line on what it is for.")] = field(default="", kw_only=True)
    scopes: Annotated[
        Mapping[str, str],
        ask("Scopes", "Such as: notes:read = Read your notes"),
        Flag("--scope", "A scope, and its words at consent.", "NAME[=TEXT]", _parse_scope_flags),
    ] = field(default_factory=dict)
    default_scopes: Annotated[
        Sequence[str],
        ask("Default scopes", "Ticked when a client names none; all if empty."),
        Flag("--default-scope"),
        Form(picks="own scopes"),
    ] = ()
    tick_all: Annotated[
        bool, ask("Tick every scope at consent", "For clients that cannot ask for more scopes later.")
    ] = field(default=False, kw_only=True)
    groups: Annotated[
        Sequence[str],
        ask("Only for users in these groups"),
        Flag("--group"),
        GROUPS,
        Protects(unless_given=("admins_only", "everyone")),
    ] = ()
    admins_only: Annotated[
        bool,
        ask("Only for admins", "That keeps machines out too. With neither this nor a group, it is for everyone."),
        Protects(unless_given=("groups", "everyone")),
    ] = field(default=False, kw_only=True)
    everyone: Annotated[bool, ask("For every user", "It lifts --admins-only and --group."), Form(omitted=True)] = field(
        default=False, kw_only=True
    )
    scope_groups: Annotated[
        Mapping[str, Sequence[str]],
        ask("Scopes that need a group", "Such as: notes:write = editors, admins"),
        Flag(
            "--scope-group",
            "Give a scope only to a group.",
            "SCOPE=GROUP",
            partial(inputs.parse_pairs, "--scope-group"),
        ),
        Form(picks="scope groups"),
        PROTECTS,
    ] = field(default_factory=dict)
    default_verdict: Annotated[
        str | None,
        Field(title="Default verdict", description="Empty for the server's.", examples=list(policy.VERDICTS)),
        RARE,
        Protects(when=_is_stricter_than_the_servers),
    ] = None
    is_default: Annotated[bool, ask("Assume this resource when a client names none"), Flag("--default"), RARE] = False
    algorithm: Annotated[
        Literal["ES256", "RS256"], ask("Signing algorithm", "RS256 is for verifiers without ES256."), RARE
    ] = "ES256"
    second_factor: Annotated[bool, ask("Require a passkey or second factor"), PROTECTS] = False
    require_dpop: Annotated[bool, ask("Require DPoP", "Few MCP clients can do it yet."), RARE, PROTECTS] = False
    personal_tokens: Annotated[bool, ask("Let users make personal access tokens for it"), RARE] = False
    pass_email: Annotated[
        bool, ask("Put the user's email address into tokens", "Consent says so. The app can read it too."), RARE
    ] = field(default=False, kw_only=True)
    sign_in: Annotated[
        str,
        ask("Its users sign in at this app", "Only that app's users may then use it. Empty for our own users."),
        Flag(metavar="PROVIDER"),
        Form(picks="apps", rare=True),
        PROTECTS,
    ] = field(default="", kw_only=True)
    tool_changes: Annotated[
        str,
        Field(
            title="New and changed tools",
            description="With review, each is hidden until an admin accepts it.",
            examples=list(TOOL_CHANGES),
        ),
        Flag(metavar="accept|review"),
        PROTECTS,
    ] = field(default="accept", kw_only=True)
    tool_default: Annotated[
        str,
        Field(title="Calls that no rule matches", examples=list(tool_rules.VERDICTS)),
        Flag(metavar="allow|ask|deny"),
        PROTECTS,
    ] = field(default="allow", kw_only=True)
    exchanges: Annotated[
        Mapping[str, Sequence[str]],
        ask("It may call these resources for its users", "With these scopes: https://mail.example.com/mcp = mail:read"),
        Flag("--exchange", "It may call that resource for its users.", "URL[=SCOPE]", _parse_exchange_flags),
        Form(picks="resource scopes", rare=True),
    ] = field(default_factory=dict)


@dataclass(frozen=True, config=STRICT)
class ByUrl:
    url: Annotated[str, target("Resource")]


@dataclass(frozen=True, config=STRICT)
class ResourceMove(ByUrl):
    new_url: Annotated[str, ask("New URL")]


@dataclass(frozen=True, config=STRICT)
class ResourceRotation(ByUrl):
    revoke: leaks.Revoke = False


class ResourceView(View):
    url: str
    name: str
    description: str
    scopes: dict[str, str]
    default_scopes: list[str]
    tick_all: bool
    groups: list[str]
    admins_only: bool
    scope_groups: dict[str, list[str]]
    default_verdict: Verdict | None
    is_default: bool
    algorithm: str
    second_factor: bool
    require_dpop: bool
    personal_tokens: bool
    pass_email: bool
    sign_in: str
    tool_changes: str
    tool_default: str
    exchanges: dict[str, list[str]]
    heard_at: Moment | None
    is_gone: bool = Field(description="The built-in proxy has served it, and no longer does.")

    @property
    def label(self) -> str:
        return self.name or self.url


def search_resources(db: Session, search: Search) -> Page[ResourceView]:
    without_slash = Search(q=search.words.rstrip("/"))  # A URL is often pasted with one at its end.
    matching = listing.containing(without_slash, Resource.url, Resource.name, Resource.description)
    query = select(Resource).where(resources.REGISTERED, *matching)
    return listing.page(db, ResourceView, query, search, Resource.key)


KIND = Kind(
    "resources",
    "MCP servers that tokens are issued for.",
    Listing(ResourceView, search_resources, "No resources yet. Add one with `authsrv resource add URL`."),
    key="url",
    has_page=True,
)


def add(op: Operation, wanted: NewResource) -> tuple[Resource, str]:
    """Returns the resource and its secret, which is not stored."""
    url = _check_url(wanted.url)
    columns = _columns(wanted) | _who_may_use(wanted, None)
    resource_secret = secret.new(resources.SECRET_PREFIX)
    _note_unknown_groups(op, columns)
    if wanted.is_default:
        _clear_default(op)
    if not insert_new(
        op.db, Resource, url=url, key=urls.resource_key(url), secret_digest=secret.digest(resource_secret), **columns
    ):
        raise InputError(f"that resource is already registered, as {resources.require_typed(op.db, url).url}")
    resource = resources.require_typed(op.db, url)
    _check_sign_in_last(op, resource)
    if rulebooks.has_rules(op.db, resource):
        rulebooks.mark_changed(op.db, resource)
        op.notes.append("Its guard needs the secret, or else it answers every tool call with 503.")
    op.changed(
        "resource.add", url, _difference(resource, None), **{name: value for name, value in columns.items() if value}
    )
    return resource, resource_secret


def _check_sign_in_last(op: Operation, resource: Resource) -> None:
    """A file may add the app after the resource that names it."""
    op.last_steps["sign-in", resource.id] = partial(own_login.check_sign_in, op.db, resource)


def _difference(resource: Resource, before: NewResource | None) -> Difference:
    return differences.between("resource", resource.url, before, as_input(resource))


def _clear_default(op: Operation) -> None:
    for resource in op.db.scalars(select(Resource).where(Resource.is_default)).all():
        _store(op, resource, replace(as_input(resource), is_default=False))


def _note_unknown_groups(op: Operation, columns: dict[str, Any]) -> None:
    for_scopes = [name for names in columns.get("scope_groups", {}).values() for name in names]
    groups.note_unknown(op, [*columns.get("groups", ()), *for_scopes])


@KIND.action("add", "Add a resource", previewed=False)
def _add(op: Operation, given: NewResource) -> Outcome:
    """Register an MCP server by the URL that clients connect to."""
    resource, op.secrets["secret"] = add(op, given)
    advice = "The secret is shown once. The guard needs it for tool rules, the logs, connections and token exchange."
    return Outcome(f"Adding {resource.label}", id=resource.url, record=ResourceView.record(resource), advice=advice)


def as_input(resource: Resource) -> NewResource:
    stored = [setting.name for setting in fields(NewResource) if setting.name != "everyone"]
    return NewResource(**{name: getattr(resource, name) for name in stored})


def _store(op: Operation, resource: Resource, wanted: NewResource) -> None:
    """The URL stays as it was first spelt, since it is every token's audience."""
    if wanted.is_default and not resource.is_default:
        _clear_default(op)
    before = as_input(resource)
    columns = _columns(wanted) | _who_may_use(wanted, resource)
    if any(columns[name] != getattr(resource, name) for name in ("tool_default", "tool_changes")):
        tool_effects.watch(op, resource)
    changed = op.set_fields(resource, columns)
    _check_sign_in_last(op, resource)
    if changed.get("tool_changes") == "accept":
        _release_held_tools(op, resource)
    _note_unknown_groups(op, changed)
    op.changed("resource.change", resource.url, _difference(resource, before), **changed)


def _release_held_tools(op: Operation, resource: Resource) -> None:
    releasing = update(Tool).where(Tool.resource_id == resource.id, Tool.held).values(held=False)
    if names := sorted(op.db.scalars(releasing.returning(Tool.name))):
        op.notes.append(f"This releases the tools that waited for review: {text.clean(', '.join(names), 300)}.")
        op.audit("tool.release", resource.url, tools=names)


def change(op: Operation, url: str, **settings: Any) -> None:
    resource = resources.require_typed(op.db, url)
    scopes_before = list(resource.scopes)
    _store(op, resource, replace(as_input(resource), **settings))
    if dropped := [name for name in scopes_before if name not in resource.scopes]:
        op.notes.append(f"It no longer has {', '.join(dropped)}: the scopes that you give replace the old ones.")


def _current(db: Session, url: str) -> NewResource:
    return as_input(resources.require_typed(db, url))


@KIND.action("change", "Change the resource", current=_current, may_need_confirming=True)
def _change(op: Operation, given: NewResource) -> Outcome:
    change(op, **vars(given))
    return Outcome(f"Changing {resources.require_typed(op.db, given.url).label}", id=given.url)


@KIND.action("move", "Give the resource a new URL", arguments=("url", "new_url"))
def _move(op: Operation, given: ResourceMove) -> Outcome:
    """Give a resource a new URL. It keeps its settings, rules, tools and secret, and its clients must connect again."""
    resource = resources.require_typed(op.db, given.url)
    if resource.key in built_in.upstreams_by_key:
        raise InputError("authsrv is serving it at that URL; change its file or command first")
    resource_moves.move(op, resource, _check_url(given.new_url))
    resource.served_path = None
    return Outcome(f"Moving {given.url.strip()} to {resource.url}", id=resource.url)


@KIND.action("rotate-secret", "Replace the resource's secret")
def _rotate_secret(op: Operation, given: ResourceRotation) -> Outcome:
    """Give a resource a new secret. The old one stops at once."""
    resource = resources.require_typed(op.db, given.url)
    op.secrets["secret"] = secret.new(resources.SECRET_PREFIX)
    resource.secret_digest = secret.digest(op.secrets["secret"])
    resource.confirmed_at = None  # No guard can get its tool rules until it has the new secret.
    its_services = [service.id for service in op.db.scalars(select(Service)) if resource.key in service.resources]
    versions.outdate(op.db, Service, Service.id.in_(its_services))  # Nor may it keep users' credentials.
    op.changed("resource.secret", resource.url, differences.of_secret("resource", resource.url, "secret"))
    leaks.after_replacing(op, "secret", reconcile.exchanged_by(op.db, [resource.id]), revoke=given.revoke)
    doing = "Replacing the secret stops the old one at once, and"
    advice = "The secret is shown once. Give it to the guard, and restart that."
    return Outcome(doing, id=given.url, record={"url": given.url}, advice=advice)


@KIND.action_on(ByUrl, "remove", "Remove the resource", "Removing {}")
def remove(op: Operation, url: str) -> str:
    """Remove a resource, and end its grants."""
    resource = resources.require_typed(op.db, url)
    removal = differences.between("resource", resource.url, as_input(resource), None)
    rulebooks.mark_changed(op.db, resource)
    if resource.key in built_in.upstreams_by_key:
        op.notes.append("Take it out of authsrv's file or command too, or the next start adds it again, for admins.")
    op.delete(resource, "the MCP server was removed", resource.url, removal)
    return resource.label


def _put(op: Operation, wanted: NewResource, resource: Resource | None) -> Resource:
    if resource:
        _store(op, resource, wanted)
    else:
        resource, op.secrets[wanted.url.strip()] = add(op, wanted)
    return resource


def _stored(db: Session) -> dict[str, Resource]:
    registered = select(Resource).where(resources.REGISTERED).order_by(Resource.key)
    return {resource.key: resource for resource in db.scalars(registered)}


KIND.section = Section(
    table="resource",
    input=NewResource,
    stored=_stored,
    key=lambda db, wanted, unmatched: urls.resource_key(_check_url(wanted.url)),
    as_input=as_input,
    label=lambda resource: resource.url,
    put=_put,
    remove=lambda op, resource: remove(op, resource.url),
)


def _check_url(typed: str) -> str:
    url = typed.strip()
    urls.parse_server(url, "a resource")
    if len(url) > MAX_URL_LENGTH:
        raise InputError(f"a resource's URL may have at most {MAX_URL_LENGTH} characters")
    return url


def _columns(wanted: NewResource) -> dict[str, Any]:
    """Check the settings, and return the columns that they set."""
    scope_groups = {name.strip(): users.check_groups(names) for name, names in wanted.scope_groups.items()}
    without_groups = [name for name, names in scope_groups.items() if not names]
    if without_groups:
        raise InputError(f"name the groups that may have the scope {without_groups[0]}")
    defaults = scopes.split_typed(wanted.default_scopes)
    if wanted.require_dpop and wanted.personal_tokens:
        raise InputError("a personal access token cannot do DPoP, so a resource cannot have both")
    return {
        "name": text.clean(wanted.name, 80),
        "description": text.clean(wanted.description, 300),
        "tick_all": wanted.tick_all,
        "pass_email": wanted.pass_email,
        "sign_in": wanted.sign_in.strip().lower(),
        "tool_changes": inputs.require_choice("tool_changes", wanted.tool_changes, TOOL_CHANGES),
        "tool_default": inputs.require_choice("tool_default", wanted.tool_default, tool_rules.VERDICTS),
        "scopes": _check_scopes(wanted.scopes, defaults, list(scope_groups)),
        "default_scopes": defaults,
        "scope_groups": scope_groups,
        "default_verdict": policy.parse_verdict(wanted.default_verdict) if wanted.default_verdict else None,
        "is_default": wanted.is_default,
        "algorithm": wanted.algorithm,
        "second_factor": wanted.second_factor,
        "require_dpop": wanted.require_dpop,
        "personal_tokens": wanted.personal_tokens,
        "exchanges": {
            inputs.resource_keys([url])[0]: [scopes.check_name(name) for name in scopes.split_typed(names)]
            for url, names in wanted.exchanges.items()
        },
    }


def _who_may_use(wanted: NewResource, stored: Resource | None) -> dict[str, Any]:
    """Everyone, admins, or groups. A change keeps the other settings, so a new choice takes the stored one's place."""
    groups = users.check_groups(wanted.groups)
    has_new_groups = bool(groups) and (stored is None or groups != stored.groups)
    has_become_admins_only = wanted.admins_only and not (stored and stored.admins_only)
    if wanted.everyone + has_new_groups + has_become_admins_only > 1:
        raise InputError("a resource is for everyone, for admins only, or for groups; choose one")
    return {
        "groups": [] if wanted.everyone or has_become_admins_only else groups,
        "admins_only": wanted.admins_only and not wanted.everyone and not has_new_groups,
    }


def _check_scopes(described: Mapping[str, str], defaults: Sequence[str], for_groups: Sequence[str]) -> dict[str, str]:
    known = {
        scopes.check_name(name.strip()): text.clean(words)
        for names, words in described.items()
        for name in names.strip(", ").split(",")
    }
    reserved = [name for name in known if name in scopes.IDENTITY]
    if reserved:
        raise InputError(f"{reserved[0]} is a scope of OpenID Connect; give yours a prefix, as in notes:{reserved[0]}")
    if len(" ".join(known)) > MAX_SCOPE_CHARACTERS:
        raise InputError(f"a resource's scope names may come to at most {MAX_SCOPE_CHARACTERS:,} characters")
    for name in [*defaults, *for_groups]:
        if name not in known:
            use = "is a default scope" if name in defaults else "needs a group"
            raise InputError(
                f"{name!r} {use}, but is not one of the resource's scopes.{text.did_you_mean(name, known)}"
            )
    return known
