"""What users see of, and do to, their own accounts."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from authsrv import clock
from authsrv.protocol.oauth import redirects
from authsrv.protocol.oauth.scopes import OPENID, PERSONAL
from authsrv.server import resources
from authsrv.server.access import grant_kinds, revocation
from authsrv.server.accounts import editing, passwords, sessions, sign_in_methods
from authsrv.server.clients import lookup
from authsrv.server.core.db.models import BrowserSession, Grant, Organization, User
from authsrv.server.core.instance import Instance
from authsrv.server.core.records import events
from authsrv.server.selfservice import own_grants


@dataclass(frozen=True)
class ConnectedApp:
    """One user's grants to one client for one resource, in one organization."""

    client_id: str
    resource_id: str
    kind: str
    label: str
    name: str
    place: str
    resource: str
    resource_name: str
    organization: Organization
    scopes: list[str]
    grants: int
    read_only_grants: int
    first_used_at: float
    last_used_at: float | None
    members: list[str] | None
    """For the portal: the names of the members that it may use."""


def connected_apps(db: Session, user: User) -> list[ConnectedApp]:
    grouped: dict[tuple[str, str, str], list[Grant]] = {}
    members_by_client: dict[str, list[Grant]] = {}
    for grant in own_grants.live(db, user):
        if grant.kind == grant_kinds.PORTAL_MEMBER.name:
            members_by_client.setdefault(grant.client_id, []).append(grant)
        # An exchanged grant ends with its parent, and personal access tokens have a list of their own.
        elif grant.kind not in (grant_kinds.EXCHANGE.name, grant_kinds.PERSONAL_TOKEN.name):
            grouped.setdefault((grant.client_id, grant.resource_id, grant.organization_id), []).append(grant)
    apps = [_summarise(same, members_by_client.get(same[0].client_id, [])) for same in grouped.values()]
    return sorted(apps, key=lambda app: -(app.last_used_at or app.first_used_at))


def _summarise(same: Sequence[Grant], portal_members: Sequence[Grant]) -> ConnectedApp:
    client = same[0].client
    resource = same[0].resource
    members = portal_members if resource.id == resources.PORTAL else ()
    member_names = {grant.resource.name or str(grant.resource.short_name) for grant in members}
    described = resource.scopes | {OPENID: "Know who you are"} | PERSONAL
    held = {name for grant in same for name in grant.scopes}
    permissions = [words or name for name, words in described.items() if name in held]
    if not resource.scopes and resource.id != resources.OPENID:
        permissions.insert(0, "Whatever the server lets you do")
    return ConnectedApp(
        client_id=client.id,
        resource_id=resource.id,
        kind="command line" if same[0].kind == grant_kinds.COMMAND_LINE.name else client.kind,
        label=lookup.label(client),
        name=client.name,
        place=redirects.parse(same[-1].redirect_uri).place if same[-1].redirect_uri else "a device",
        resource=resource.url,
        resource_name=resource.name,
        organization=same[-1].organization,
        scopes=permissions,
        grants=len(same),
        read_only_grants=sum(grant.read_only for grant in same),
        first_used_at=same[0].created_at,
        last_used_at=max(grant.last_active_at or 0 for grant in (*same, *members)) or None,
        members=sorted(member_names, key=str.casefold) if resource.id == resources.PORTAL else None,
    )


def disconnect(db: Session, user: User, app: tuple[str, str, str] | None) -> None:
    """Revoke the user's grants to one app, given by the ids of its client, resource and organization, or to all.

    Without an organization, the app's grants end in all of them.
    """
    which = []
    if app:
        client_id, resource_id, organization_id = app
        which = [Grant.client_id == client_id, Grant.resource_id == resource_id]
        if organization_id:
            which.append(Grant.organization_id == organization_id)
    revocation.revoke_grants(db, events.actor(user), "the user revoked it", Grant.user_id == user.id, *which)


def browser_sessions(db: Session, user: User) -> Sequence[BrowserSession]:
    live = select(BrowserSession).where(BrowserSession.user_id == user.id, BrowserSession.expires_at > clock.now())
    return db.scalars(live.order_by(BrowserSession.created_at.desc())).all()


def end_session(db: Session, user: User, session_id: str) -> None:
    db.execute(delete(BrowserSession).where(BrowserSession.user_id == user.id, BrowserSession.id == session_id))
    events.audit(db, events.actor(user), "session.end", user.name)


async def change_password(
    instance: Instance, session: BrowserSession, current: str, new: str, device: sessions.Device
) -> str:
    """Ends every session, and returns the cookie of a new one. Guesses are throttled as at sign-in."""
    sessions.require_passwords_on(instance)
    new_hash = await passwords.in_thread(passwords.make_hash, new)

    def change(db: Session, proven: User) -> str:
        sign_in_methods.recheck(db, session)
        editing.set_password(db, events.actor(proven), proven, new_hash)
        return sessions.start(db, proven, device, session.sign_in)

    if not session.user.has_password:
        return await instance.database.write(lambda db: change(db, db.get_one(User, session.user_id)))
    return await sessions.with_password(instance, session.user.name, current, device, change)
