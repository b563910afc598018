"""The folders that stdio servers keep for their users. They outlast a user, until an admin deletes them."""

import asyncio
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field
from pydantic.dataclasses import dataclass
from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv import user_folders
from authsrv.protocol import text
from authsrv.protocol.errors import InputError, NotFoundError
from authsrv.server.accounts import users
from authsrv.server.core import data_folder
from authsrv.server.core.db.models import Client, User
from authsrv.server.core.db.statements import among
from authsrv.server.core.instance import Instance
from authsrv.server.core.records import differences
from authsrv.server.manage.base import listing
from authsrv.server.manage.base.effects import Outcome
from authsrv.server.manage.base.inputs import STRICT, ask
from authsrv.server.manage.base.kind import Kind
from authsrv.server.manage.base.listing import Listing, Page, Search, View
from authsrv.server.manage.base.operation import Operation
from authsrv.user_folders import Folders

_MAX_NAMED = 10
OwnerKind = Literal["user", "client", "workload", "removed"]


@dataclass(frozen=True, config=STRICT)
class ByOwner:
    owner: Annotated[str, ask("Owner", "The id that the folders are named after.")]


class FolderView(View):
    owner: str = Field(description="The id that the folders are named after.")
    kind: OwnerKind
    name: str
    paths: list[str]


def _by_owner(data_dir: Path) -> dict[str, list[Folders]]:
    found = defaultdict(list)
    for folders in user_folders.existing(data_dir):
        if folders.user_id:
            found[folders.user_id].append(folders)
    return found


def _paths(owned: list[Folders]) -> list[Path]:
    every = (folders.path(kind) for folders in sorted(owned) for kind in user_folders.LASTING_KINDS)
    return [path for path in every if path.exists()]


def _owners(db: Session, ids: list[str]) -> dict[str, tuple[OwnerKind, str]]:
    """What each id stands for, and its name. A workload's id is hashed, so its name is unknown."""
    owners: dict[str, tuple[OwnerKind, str]] = {}
    for owner in ids:
        owners[owner] = ("workload" if user_folders.is_hashed(owner) else "removed", "")
    for client_id, name in db.execute(select(Client.id, Client.name).where(among(db, Client.id, ids))):
        owners[client_id] = ("client", name)
    for user_id, name in db.execute(select(User.id, User.name).where(among(db, User.id, ids))):
        owners[user_id] = ("user", name)
    return owners


def _search(db: Session, search: Search) -> Page[FolderView]:
    """Those of removed owners come first."""
    owned = _by_owner(data_folder.of(db))
    owners = _owners(db, list(owned))
    words = users.name_key(search.words)
    found = [owner for owner, (kind, name) in owners.items() if words in users.name_key(f"{owner} {kind} {name}")]
    found.sort(key=lambda owner: (owners[owner][0] != "removed", owners[owner][1], owner))

    def view(owner: str) -> FolderView:
        kind, name = owners[owner]
        return FolderView(owner=owner, kind=kind, name=name, paths=list(map(str, _paths(owned[owner]))))

    return listing.page_by_position(found, search, view)


KIND = Kind(
    "folders",
    "The folders that stdio servers keep for their users.",
    Listing(FolderView, _search, "There are no folders. A stdio server makes them for each user who calls it."),
    key="owner",
)


def _listed(owned: list[Folders]) -> str:
    paths = _paths(owned)
    more = f" and {len(paths) - _MAX_NAMED} more" if len(paths) > _MAX_NAMED else ""
    return ", ".join(map(str, paths[:_MAX_NAMED])) + more


def note_left_behind(op: Operation, user: User) -> None:
    """For the removal of a user."""
    if listed := _listed(_by_owner(data_folder.of(op.db)).get(user.id, [])):
        op.notes.append(
            f"Their files stay in {listed}. Afterwards you can delete those with `authsrv folder remove {user.id}`."
        )


async def _delete(instance: Instance, given: ByOwner) -> None:
    def delete() -> None:
        for folders in _by_owner(instance.settings.data_dir.resolve()).get(given.owner.strip(), []):
            folders.delete()

    await asyncio.to_thread(delete)


@KIND.action("remove", "Delete the folders", afterwards=_delete)
def _remove(op: Operation, given: ByOwner) -> Outcome:
    """Delete the folders of a user who has been removed, at every server."""
    owner = given.owner.strip()
    if user := users.find(op.db, owner):
        raise InputError(f"{user.name} is still a user; remove them first, and then give their id, {user.id}")
    owned = _by_owner(data_folder.of(op.db)).get(owner)
    if not owned:
        raise NotFoundError(f"no folder belongs to {text.clean(owner)!r}; `authsrv folder list` shows the owners' ids")
    kind, name = _owners(op.db, [owner])[owner]
    if kind in ("user", "client"):
        raise InputError(f"these folders belong to the {kind} {name}; remove the {kind} first")
    op.changed("folder.remove", owner, differences.between("folders", owner, {"paths": _listed(owned)}, None))
    op.notes.append("Only a backup can bring the files back.")
    if earlier := sorted(data_folder.of(op.db).glob(f"{user_folders.BEFORE_RESTORE}*")):
        op.notes.append(f"Any copies in {', '.join(map(str, earlier))} stay, until you delete those by hand.")
    return Outcome("This deletes the folders for good, and")
