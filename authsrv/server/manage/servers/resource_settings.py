"""The settings of a resource, as an operator gives them and as they are stored."""

from collections.abc import Mapping, Sequence
from dataclasses import field, fields
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic.dataclasses import dataclass
from sqlalchemy.orm import Session

from authsrv.protocol import text, urls
from authsrv.protocol.errors import InputError
from authsrv.protocol.mcp import tool_rules
from authsrv.protocol.oauth import policy, scopes
from authsrv.server.accounts import users
from authsrv.server.clients import rulebook
from authsrv.server.core.db.models import Resource
from authsrv.server.core.protections import PROTECTS, Protects
from authsrv.server.manage.base import inputs
from authsrv.server.manage.base.inputs import GROUPS, RARE, STRICT, Flag, Form, ask
from authsrv.server.manage.servers.upstream_settings import UpstreamFields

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
class _ResourceFields:
    url: Annotated[
        str,
        ask("URL", "The one that clients connect to, such as https://notes.example.com/mcp."),
        Flag(help="The URL that clients connect to, or a short name.", metavar="RESOURCE"),
    ]
    name: Annotated[str, ask("Name", "Users see it at consent, and in their list of servers.")] = field(
        default="", kw_only=True
    )
    description: Annotated[str, ask("Description", "One line on what it is for.")] = field(default="", kw_only=True)
    short_name: Annotated[
        str, ask("Short name", "For commands and files, such as notes. If it is empty, one is chosen.")
    ] = field(default="", kw_only=True)
    path: Annotated[
        str,
        ask("Path", "Where authsrv serves it, if not at /NAME/mcp. `resource move` changes it."),
        Flag(only_in="add"),
        Form(omitted=True),
    ] = field(default="", kw_only=True)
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
    portal: Annotated[
        bool, ask("Offer it in the portal", "For a server with a guard of its own. One that authsrv serves always is.")
    ] = field(default=False, kw_only=True)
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
        Flag("--exchange", "It may call that resource for its users.", "RESOURCE[=SCOPE]", _parse_exchange_flags),
        Form(picks="resource scopes", rare=True),
    ] = field(default_factory=dict)


@dataclass(frozen=True, config=STRICT)
class NewResource(UpstreamFields, _ResourceFields):
    """An MCP server that has a guard of its own, or one that authsrv serves."""


def as_input(resource: Resource) -> NewResource:
    stored = [setting.name for setting in fields(NewResource) if hasattr(resource, setting.name)]
    return NewResource(**{name: getattr(resource, name) for name in stored})


def check_url(typed: str) -> str:
    url = typed.strip()
    urls.parse_server(url, "a resource")
    if len(url) > MAX_URL_LENGTH:
        raise InputError(f"a resource's URL may have at most {MAX_URL_LENGTH} characters")
    return url


def columns(wanted: NewResource) -> dict[str, Any]:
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
        "portal": wanted.portal,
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


def says_who_may_use(wanted: NewResource) -> bool:
    return wanted.everyone or bool(users.check_groups(wanted.groups))


def who_may_use(wanted: NewResource, stored: Resource | None) -> dict[str, Any]:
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
