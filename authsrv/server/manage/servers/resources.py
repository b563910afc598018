"""Resources: the MCP servers that tokens are issued for."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from pydantic import Field
from pydantic.dataclasses import dataclass
from sqlalchemy import select, update
from sqlalchemy.orm import Session

from authsrv.outbound import survey
from authsrv.protocol import secret, short_names, text, urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp.health import Health
from authsrv.protocol.oauth.policy import Verdict
from authsrv.server import resources
from authsrv.server.access import reconcile, resource_uses
from authsrv.server.core.db import versions
from authsrv.server.core.db.models import Resource, Service, Tool, ToolRuleRow
from authsrv.server.core.db.statements import insert_new
from authsrv.server.core.records import differences
from authsrv.server.core.records.differences import Difference, SecretChange
from authsrv.server.manage.base import leaks, listing
from authsrv.server.manage.base.effects import Outcome
from authsrv.server.manage.base.inputs import STRICT, Flag, ask, target
from authsrv.server.manage.base.kind import Kind, Section
from authsrv.server.manage.base.listing import Listing, Moment, Page, Search, View
from authsrv.server.manage.base.operation import Operation
from authsrv.server.manage.people import groups, own_login
from authsrv.server.manage.servers import (
    pausing,
    portal,
    resource_entries,
    resource_moves,
    resource_settings,
    tool_effects,
    upstream_settings,
    upstreams,
)
from authsrv.server.manage.servers.resource_settings import NewResource, as_input
from authsrv.server.manage.servers.upstream_settings import PastedUpstream
from authsrv.server.resources import built_in, stored
from authsrv.server.resources.portal import is_member
from authsrv.server.tools import health, rulebooks


@dataclass(frozen=True, config=STRICT)
class ByUrl:
    url: Annotated[str, target("MCP server"), Flag(help="Its URL or short name.", metavar="RESOURCE")]


@dataclass(frozen=True, config=STRICT)
class ResourceMove(ByUrl):
    new_url: Annotated[str, ask("New URL", "For a server that has an upstream, a new short name.")]


@dataclass(frozen=True, config=STRICT)
class ResourcePause(ByUrl):
    reason: Annotated[str, ask("Reason", "Callers are told it, and anyone can read it.")] = ""


@dataclass(frozen=True, config=STRICT)
class ResourceRotation(ByUrl):
    revoke: leaks.Revoke = False


class ResourceView(View):
    short_name: str
    url: str
    health: Health = "unknown"
    name: str
    description: str
    upstream: str = Field(description="If authsrv serves it from the database.")
    scopes: dict[str, str]
    default_scopes: list[str]
    tick_all: bool
    groups: list[str]
    admins_only: bool
    portal: bool = Field(description="It is offered in the portal, though authsrv does not serve it.")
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
    public_tools: list[str] = Field(
        description="As its guard last said. None is public while it is only for some users."
    )
    exchanges: dict[str, list[str]]
    heard_at: Moment | None
    is_gone: bool = Field(description="The built-in proxy has served it, and no longer does.")

    @property
    def label(self) -> str:
        return self.name or self.url


def search_resources(db: Session, search: Search) -> Page[ResourceView]:
    without_slash = Search(q=search.words.rstrip("/"))  # A URL is often pasted with one at its end.
    matching = listing.containing(without_slash, Resource.url, Resource.name, Resource.short_name, Resource.description)
    query = select(Resource).where(resources.REGISTERED, *matching)
    page = listing.page(db, ResourceView, query, search, Resource.key)
    rows = resources.by_url(db, (item.url for item in page.items))
    states = health.states(db, set(rows.values()))
    for item in page.items:
        item.health = states[rows[item.url].key].health
    return page


KIND = Kind(
    "resources",
    "MCP servers that tokens are issued for.",
    Listing(ResourceView, search_resources, "No resources yet. Add one with `authsrv resource add`."),
    key="url",
    has_page=True,
)


def add(op: Operation, wanted: NewResource, *, from_file: bool = False) -> tuple[Resource, str]:
    """Returns the resource and its secret, which is not stored."""
    identity = _identity_of_new(op, wanted, from_file=from_file)
    url = identity["url"]
    resources.refuse_portal(op.db, url)
    is_served = "served_path" in identity
    if is_served and not (resource_settings.says_who_may_use(wanted) or from_file):
        wanted = replace(wanted, admins_only=True)
    columns = resource_settings.columns(wanted) | resource_settings.who_may_use(wanted, None)
    resource_secret = secret.new(resources.SECRET_PREFIX)
    _note_unknown_groups(op, columns)
    if wanted.is_default:
        _clear_default(op)
    digest = secret.digest(resource_secret)
    if not insert_new(op.db, Resource, key=urls.resource_key(url), secret_digest=digest, **identity, **columns):
        raise InputError(f"that resource is already registered, as {resources.require_typed(op.db, url).url}")
    resource = resources.require_typed(op.db, url)
    hidden = upstreams.store(op, resource, wanted, from_file=from_file)
    portal.note_settings(op, resource, was_member=False)
    _check_sign_in_last(op, resource)
    rulebooks.mark_summaries_changed(op.db)
    if rulebooks.has_rules(op.db, resource):
        rulebooks.publish(op.db, resource, rulebooks.load(op.db, resource))
        if not is_served:
            op.notes.append("Its guard needs the secret, or else it answers every tool call with 503.")
    if resource.is_gone:
        op.notes.append(f"{resource.short_name} has no upstream. Its settings wait until the proxy's file serves it.")
    details = {name: value for name, value in columns.items() if value}
    op.changed("resource.add", url, _difference(resource, None, hidden), **details)
    return resource, resource_secret


def _identity_of_new(op: Operation, wanted: NewResource, *, from_file: bool) -> dict[str, Any]:
    """The columns that say where it is. A file may name a server that the proxy's own file has yet to serve."""
    name = short_names.as_typed(wanted.url)
    has_upstream = bool(wanted.upstream.strip())
    if name is None and not has_upstream:
        url = resource_settings.check_url(wanted.url)
        if wanted.path.strip():
            raise InputError("path is only for a resource that authsrv serves, which goes by its short name")
        if existing := resources.find(op.db, url):
            raise InputError(f"that resource is already registered, as {existing.url}")
        if wanted.short_name.strip():
            return {"url": url, "short_name": _require_free(op.db, wanted.short_name)}
        parsed = urls.parse(url)
        return {
            "url": url,
            "short_name": free_short_name(op.db, short_names.derive(wanted.name, parsed.path, parsed.host)),
        }
    if not has_upstream and not from_file:
        raise InputError(f"give the URL that clients connect to; or to have authsrv serve {name}, give its --upstream")
    short_name = _require_free(op.db, wanted.short_name.strip() or wanted.url)
    path = resource_entries.path_of_new(wanted)
    url = resource_settings.check_url(op.instance.settings.issuer + path)
    if has_upstream:
        _require_unserved(op, path)
    return {"url": url, "short_name": short_name, "served_path": path, "is_gone": not has_upstream}


def _require_unserved(op: Operation, path: str) -> None:
    if other := resources.served_at(op.db, path):
        raise InputError(f"{path} is the path of {other.short_name}; choose another name, or change that resource")
    if health.is_served_from_file(op.db, urls.resource_key(op.instance.settings.issuer + path)):
        raise InputError(f"authsrv serves {path} from its file or command; take it out of that first")


def free_short_name(db: Session, wanted: str) -> str:
    """It, or else it with a number."""
    alike = select(Resource.short_name).where(Resource.short_name.startswith(wanted))
    return short_names.first_free(wanted, set(db.scalars(alike)))


def _require_free(db: Session, typed: str) -> str:
    name = short_names.parse(typed)
    if other := resources.by_short_name(db, name):
        raise InputError(f"{name} is already the short name of {other.url}; choose another, or change that resource")
    return name


def _check_sign_in_last(op: Operation, resource: Resource) -> None:
    """A file may add the app after the resource that names it."""
    op.last_steps["sign-in", resource.id] = partial(own_login.check_sign_in, op.db, resource)


def _difference(resource: Resource, before: NewResource | None, hidden: dict[str, SecretChange]) -> Difference:
    return differences.between("resource", resource.url, before, as_input(resource), hidden)


def _clear_default(op: Operation) -> None:
    for resource in op.db.scalars(select(Resource).where(Resource.is_default)).all():
        _store(op, resource, replace(as_input(resource), is_default=False))


def _note_unknown_groups(op: Operation, columns: dict[str, Any]) -> None:
    for_scopes = [name for names in columns.get("scope_groups", {}).values() for name in names]
    groups.note_unknown(op, [*columns.get("groups", ()), *for_scopes])


@KIND.action("add", "Add a resource", previewed=False)
def _add(op: Operation, given: NewResource) -> Outcome:
    """Register a guarded MCP server by its URL. Or give a short name and --upstream, and authsrv serves it."""
    resource, resource_secret = add(op, given)
    if resource.upstream:
        advice = f"Give clients this URL: {resource.url}"
        if resource.admins_only and not given.admins_only:
            op.notes.append("It is only for admins, until you open it to groups (--group) or to everyone (--everyone).")
        elif not (resource.admins_only or resource.groups):
            op.notes.append("Every user who is not a guest may use it.")
    else:
        op.secrets["secret"] = resource_secret
        advice = (
            "The secret is shown once. The guard needs it for tool rules, the logs, connections and token exchange."
        )
    record = ResourceView.record(resource)
    del record["health"]
    return Outcome(f"Adding {resource.label}", id=resource.url, record=record, advice=advice)


@KIND.action("serve", "Add an MCP server", has_command=False)
def _serve(op: Operation, given: PastedUpstream) -> Outcome:
    """Paste the URL of an MCP server. authsrv looks at what is there, and then serves it behind sign-in."""
    settings = dict(vars(given))
    short_name = settings.pop("short_name").strip() or _short_name_for_pasted(op.db, given)
    return _add(op, NewResource(short_name, **settings))


def _short_name_for_pasted(db: Session, given: PastedUpstream) -> str:
    """A vendor's host says more than its path."""
    host = urls.parse(survey.parse_target(given.upstream)).host
    derived = short_names.derive(given.name, "", host)
    return free_short_name(db, f"{derived}-mcp" if derived in upstream_settings.OWN_PATHS else derived)


def _store(op: Operation, resource: Resource, wanted: NewResource, *, from_file: bool = False) -> None:
    """The URL stays as it was first spelt, since it is every token's audience."""
    if wanted.path.strip() not in ("", resource.served_path):
        raise InputError("its path cannot be set; `authsrv resource move` changes it")
    if wanted.is_default and not resource.is_default:
        _clear_default(op)
    before = as_input(resource)
    was_member = is_member(resource)
    columns = resource_settings.columns(wanted) | resource_settings.who_may_use(wanted, resource)
    if wanted.short_name.strip().lower() not in ("", resource.short_name):
        columns["short_name"] = _require_free(op.db, wanted.short_name)
    if any(columns[name] != getattr(resource, name) for name in ("tool_default", "tool_changes")):
        tool_effects.watch(op, resource)
    changed = op.set_fields(resource, columns)
    if wanted.upstream.strip() and not resource.upstream:
        _take_over_from_file(op, resource)
    hidden = upstreams.store(op, resource, wanted, from_file=from_file)
    if changed or before.allow_private != resource.allow_private:
        portal.note_settings(op, resource, was_member=was_member)
    _check_sign_in_last(op, resource)
    if changed.get("tool_changes") == "accept":
        _release_held_tools(op, resource)
    if "short_name" in changed and resource.upstream:
        op.notes.append(f"Its URL stays {resource.url}. `authsrv resource move` changes that.")
    _note_unknown_groups(op, changed)
    op.changed("resource.change", resource.url, _difference(resource, before, hidden), **changed)


def _take_over_from_file(op: Operation, resource: Resource) -> None:
    if resource.served_path is None:
        raise InputError(f"{resource.url} has a guard of its own. To have authsrv serve it, add it under a short name")
    if not resource.is_gone:
        raise InputError("authsrv serves it from its file or command; take it out of that first")
    resource.is_gone = False
    resource_moves.follow_issuer(op, resource)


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
    resource = resources.require_typed(op.db, given.url)
    change(op, **vars(given))
    return Outcome(f"Changing {resource.label}", id=resource.url)


@KIND.action("move", "Give the resource a new URL", arguments=("url", "new_url"))
def _move(op: Operation, given: ResourceMove) -> Outcome:
    """Give a resource a new URL. It keeps its settings, rules, tools and secret, and its clients must connect again."""
    resource = resources.require_typed(op.db, given.url)
    if resource.key in built_in.upstreams_by_key or health.is_served_from_file(op.db, resource.key):
        raise InputError("authsrv is serving it at that URL; change its file or command first")
    if resource.upstream:
        path = upstream_settings.served_path(given.new_url)
        if path != resource.served_path:
            _require_unserved(op, path)
        resource.served_path = path
        if short_names.parse(given.new_url) != resource.short_name:
            resource.short_name = _require_free(op.db, given.new_url)
        resource_moves.follow_issuer(op, resource)
    else:
        resource_moves.move(op, resource, resource_settings.check_url(given.new_url))
        resource.served_path = None
    portal.note_settings(op, resource, was_member=True)
    return Outcome(f"Moving {given.url.strip()} to {resource.url}", id=resource.url)


@KIND.action("pause", "Pause the resource")
def _pause(op: Operation, given: ResourcePause) -> Outcome:
    """Stop an MCP server within 2 seconds: its calls, its streams and its processes. Nobody has to connect again."""
    resource = resources.require_typed(op.db, given.url)
    pausing.pause(op, resource, given.reason)
    return Outcome(f"Pausing {resource.label} stops all its calls, and", id=resource.url)


@KIND.action("resume", "Resume the resource")
def _resume(op: Operation, given: ByUrl) -> Outcome:
    """Let a paused MCP server be used again."""
    resource = resources.require_typed(op.db, given.url)
    pausing.resume(op, resource)
    return Outcome(f"Resuming {resource.label}", id=resource.url)


@KIND.action("inspect", "Look at the upstream again")
def _inspect(op: Operation, given: ByUrl) -> Outcome:
    """Look at a resource's upstream again. If it has an OAuth of its own and no service yet, add that."""
    resource = resources.require_typed(op.db, given.url)
    if not resource.upstream:
        raise InputError(f"{resource.short_name} has no stored upstream; `authsrv check` tests any MCP server")
    upstreams.inspect(op, resource, as_input(resource))
    return Outcome(f"Looking at {resource.label}", id=resource.url)


@KIND.action("rotate-secret", "Replace the resource's secret")
def _rotate_secret(op: Operation, given: ResourceRotation) -> Outcome:
    """Give a resource a new secret. The old one stops at once."""
    resource = resources.require_typed(op.db, given.url)
    op.secrets["secret"] = secret.new(resources.SECRET_PREFIX)
    resource.secret_digest = secret.digest(op.secrets["secret"])
    resource.confirmed_at = None  # No guard can get its tool rules until it has the new secret.
    its_services = [service.id for service in stored.services_of(op.db, resource)]
    versions.outdate(op.db, Service, Service.id.in_(its_services))  # Nor may it keep users' credentials.
    op.changed("resource.secret", resource.url, differences.of_secret("resource", resource.url, "secret"))
    leaks.after_replacing(op, "secret", reconcile.exchanged_by(op.db, [resource.id]), revoke=given.revoke)
    doing = "Replacing the secret stops the old one at once, and"
    advice = "The secret is shown once. Give it to the guard, and restart that."
    return Outcome(doing, id=given.url, record={"url": resource.url}, advice=advice)


@KIND.action_on(ByUrl, "remove", "Remove the resource", "Removing {}")
def remove(op: Operation, url: str) -> str:
    """Remove a resource, and end its grants."""
    resource = resources.require_typed(op.db, url)
    removal = differences.between("resource", resource.url, as_input(resource), None)
    rulebooks.mark_changed(op.db, resource)
    if health.is_served_from_file(op.db, resource.key):
        op.notes.append(
            "Take it out of authsrv's file or command too. Otherwise the next reload adds it again as a new server, "
            "with no rules and no pause."
        )
    if resource.upstream:
        for service in stored.services_of(op.db, resource):
            upstreams.detach(op, resource, service)
    stored.mark_changed(op.db)
    groups.forget_resource(op, resource)
    _note_what_names_it(op, resource)
    resource_moves.note_folders_that_stay(op, resource)
    op.delete(resource, "the MCP server was removed", resource.url, removal)
    return resource.label


def _note_what_names_it(op: Operation, resource: Resource) -> None:
    rows = op.db.scalars(select(ToolRuleRow).where(ToolRuleRow.resource_id == resource.id)).all()
    if rules := sorted(map(str, rulebooks.as_rules(op.db, rows))):
        op.notes.append(f"This removes its {text.count(len(rules), 'tool rule')}: {text.clean('; '.join(rules), 600)}.")
    if uses := resource_uses.of(op.db, resource):
        op.notes.append(
            f"Its URL is still named by {text.clean(', '.join(uses), 600)}. "
            "That will apply to any server that is added at this URL."
        )


def _put(op: Operation, wanted: NewResource, resource: Resource | None) -> Resource:
    if resource:
        _store(op, resource, wanted, from_file=True)
        return resource
    resource, resource_secret = add(op, wanted, from_file=True)
    if resource.served_path is None:
        op.secrets[resource.url] = resource_secret
    return resource


def _all_by_key(db: Session) -> dict[str, Resource]:
    registered = select(Resource).where(resources.REGISTERED).order_by(Resource.key)
    return {resource.key: resource for resource in db.scalars(registered)}


KIND.section = Section(
    table="resource",
    input=NewResource,
    stored=_all_by_key,
    key=lambda db, wanted, unmatched: resource_entries.key_of(db, wanted),
    as_input=as_input,
    as_entry=resource_entries.as_entry,
    label=lambda resource: resource.url,
    put=_put,
    remove=lambda op, resource: remove(op, resource.url),
)
