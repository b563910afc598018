"""Deciding what a process may do with each path that its command needs."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress

from authsrv.proxy.confinement import arguments, paths, programs, surroundings
from authsrv.proxy.confinement.arguments import Needs, Place
from authsrv.proxy.confinement.spec import USER_ID, Access, Permission
from authsrv.proxy.confinement.surroundings import Surroundings

_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
_ABOUT_THE_MACHINE = (
    *(f"/proc/{name}" for name in ("cpuinfo", "meminfo", "stat", "loadavg", "uptime", "version", "filesystems")),
    *(f"/proc/sys/{name}" for name in ("crypto", "kernel/osrelease", "kernel/random", "vm/overcommit_memory")),
    *("/sys/devices/system/cpu", "/sys/devices/system/node", "/sys/fs/cgroup", "/sys/kernel/mm/transparent_hugepage"),
)


class Policy:
    """What one process may reach, beside its user's folders in the data folder."""

    def __init__(self, needs: Needs, around: Surroundings, user_id: str | None) -> None:
        """Without a `user_id`, this only describes the command, and leaves out each user's own places."""
        self.permissions = [Permission(device, "full") for device in _DEVICES]
        self.permissions += [Permission(path, "read") for path in _ABOUT_THE_MACHINE]
        self.data_files: list[str] = []
        self.listable = set(needs.code.listable)
        self.names_socket = False
        self.shared: list[str] = []
        """What all of its users can change."""
        self.notes: list[str] = []
        """Where it gets less than its command names."""
        self.around = around
        self._private = around.private | set(_our_files_among(needs))
        self._etc_folders = needs.code.etc_folders
        self._allow_code(needs.code, is_for_launch=user_id is not None)
        for place in _without_overruled(needs.places):
            if USER_ID not in place.path:
                self._allow_place(place)
            elif user_id is not None:
                self._allow_place(_own_place(place, user_id))
        self.listable = {folder for folder in self.listable if not self.is_private(folder)}

    def is_private(self, path: str) -> bool:
        return paths.is_within(path, self._private)

    def access_to(self, path: str) -> Access | None:
        """The widest access that it has to a real path."""
        granted = {permission.access for permission in self.permissions if permission.covers(path)}
        widest_first: tuple[Access, ...] = ("full", "write", "read")
        return next((access for access in widest_first if access in granted), None)

    def _allow(self, path: str, access: Access, also_except: Iterable[str] = ()) -> Permission:
        """/dev and its kind are opened only by name, since root could read the whole disk there."""
        excepted = {*self._private, *self.around.per_user, *arguments.KERNELS_FOLDERS, *also_except}
        permission = Permission(path, access, sorted(other for other in excepted if paths.is_beneath(other, path)))
        self.permissions.append(permission)
        return permission

    def _allow_reading(self, path: str, also_except: Iterable[str] = ()) -> None:
        self.listable.update(_split_folders(self._allow(path, "read", also_except)))

    def _allow_public_part(self, folder: str) -> None:
        self._allow(folder, "read", paths.not_for_every_account(folder))

    def _allow_code(self, code: programs.ProgramFiles, *, is_for_launch: bool) -> None:
        for path in sorted(code.installed | code.projects):
            if self.is_private(path):
                self._note_private(path)
            elif not paths.is_within(os.path.dirname(path), code.installed):
                self._allow_reading(path)
        if is_for_launch:  # It takes a look at every file.
            for folder in sorted(code.etc_folders):
                if not self.is_private(folder):
                    self._allow_public_part(folder)

    # What arguments, variables and options name

    def _allow_place(self, place: Place) -> None:
        path = paths.real(place.path)
        users_links = [link for link in paths.links_on_the_way(place.path) if paths.is_within(link, self.around.shared)]
        if self.is_private(path):
            self._note_private(path)
        elif users_links:
            self.notes.append(f"It cannot reach {place.path}, since users can change the link {users_links[0]}.")
        elif not os.path.exists(path) and not (place.is_to_be_written and _can_be_data_file(path)):
            if place.is_explicit:
                self.notes.append(f"It cannot reach {place.path} until you create that.")
        elif place.is_to_be_written and self._may_be_written(path, place):
            self._allow_writing(path, place)
        elif not place.is_explicit and paths.is_within(path, self._etc_folders):
            self._allow_public_part(path)
        else:
            self._allow_reading(path, _personal_files(place))

    def _may_be_written(self, path: str, place: Place) -> bool:
        """If it may not, say why."""
        is_installed = not place.is_explicit and paths.is_within(path, self.around.installed)
        is_imported = not place.is_explicit and place.looks_like_code and paths.is_within(path, self.around.projects)
        if path in self.around.unchangeable or is_installed or is_imported:
            self.notes.append(
                f"It can only read {path}, which belongs to a program that runs for every user. If it keeps data "
                "there, name that file or folder in writable."
            )
            return False
        if not (place.is_explicit or os.path.isdir(path) or _can_be_data_file(path)):
            self.notes.append(f"It cannot use the socket or device {path}, unless writable names it.")
            return False
        return True

    def _allow_writing(self, path: str, place: Place) -> None:
        self.shared.append(path)
        if os.path.exists(path) and not os.access(path, os.W_OK):
            self.notes.append(f"The account that authsrv runs as may not write to {path}, so neither can it.")
        if _can_be_data_file(path):
            self.data_files.append(path)
            self._allow(path, "write")
            return
        self.names_socket |= stat.S_ISSOCK(os.stat(path).st_mode)
        personal = list(_personal_files(place))
        protected = (*self.around.unchangeable, *self.around.implicitly_readable, *personal)
        permission = self._allow(path, "full" if place.is_explicit else "write", protected)
        if permission.exceptions:
            self._allow_reading(path, personal)
            example = next(filter(os.path.lexists, permission.exceptions), permission.exceptions[0])
            self.notes.append(
                f"{path} holds {example}, which it may not change. So nothing can be added to the folders on the way "
                "there, or removed from them. Move that elsewhere, or name a narrower folder."
            )

    def _note_private(self, path: str) -> None:
        self.notes.append(f"It cannot reach {path}, which is among authsrv's own files. Move it out of those.")


def _without_overruled(places: list[Place]) -> Iterator[Place]:
    """`readable` and `writable` have the last word on a path that an argument names too."""
    explicit = {place.path for place in places if place.is_explicit}
    return (place for place in dict.fromkeys(places) if place.is_explicit or place.path not in explicit)


def _can_be_data_file(path: str) -> bool:
    if os.path.exists(path):
        return os.path.isfile(path)
    return path.endswith(arguments.DATA_SUFFIXES) and os.path.isdir(os.path.dirname(path))


def _split_folders(permission: Permission) -> Iterator[str]:
    """The folders that it covers only in part. One that holds users' own places is left out, as it would name them."""
    of_users = {os.path.dirname(exception) for exception in permission.exceptions if exception.endswith(f"/{USER_ID}")}
    for exception in permission.exceptions:
        yield from set(filter(permission.covers, paths.with_parents(os.path.dirname(exception)))) - of_users


def _own_place(place: Place, user_id: str) -> Place:
    """The part of the path that is named after the user. If that is a folder, it is created."""
    template = arguments.users_part(place.path)
    path = template.replace(USER_ID, user_id)
    is_folder = template != place.path or "." not in template.rpartition(USER_ID)[2]
    if place.is_to_be_written and is_folder and path.count("/") > 1:
        with suppress(OSError):  # If it cannot be made, the server will say so.
            os.mkdir(path, 0o700)
    return place._replace(path=path)


def _personal_files(place: Place) -> Iterator[str]:
    """An argument that names the operator's home does not open their keys, nor the files that their shell runs."""
    if not place.is_explicit:
        home = programs.operators_home()
        yield from (f"{home}/.ssh", f"{home}/Library")
        yield from (entry.path for entry in paths.entries(home) if entry.name.startswith("."))


def _our_files_among(needs: Needs) -> Iterator[str]:
    """No shared folder is searched, since a user could then spoil it with a file that looks like ours."""
    for project in needs.code.projects:
        yield from surroundings.our_files_in(project)
    implicitly_readable = (paths.real(place.path) for place in needs.places if not place.is_to_be_written)
    yield from filter(
        surroundings.has_our_variables, (f"{path}/.env" for path in (*needs.code.installed, *implicitly_readable))
    )
