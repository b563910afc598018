"""Configuration as code: all that an operator describes, as one TOML file. Each kind declares its own section."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import tomli_w
from pydantic import TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass
from sqlalchemy.orm import Session

from authsrv.protocol import text, tomlfile
from authsrv.protocol.errors import InputError
from authsrv.server.clients import rulebook
from authsrv.server.core.records import differences
from authsrv.server.manage import kinds
from authsrv.server.manage.apps import policy
from authsrv.server.manage.base import inputs, omissions, resource_names
from authsrv.server.manage.base.effects import Outcome
from authsrv.server.manage.base.inputs import STRICT, ask, long_text
from authsrv.server.manage.base.kind import Action, Section
from authsrv.server.manage.base.operation import Operation
from authsrv.server.manage.servers import resource_entries

SECTIONS = [kind.section for kind in kinds.load_all() if kind.section]


def _field_for(section: Section) -> tuple[str, Any, Any]:
    entries: Any = Sequence[section.input]  # type: ignore[name-defined]
    return section.table, entries, dataclasses.field(default=())


Configuration: Any = dataclasses.make_dataclass(
    "Configuration",
    [
        ("policy", rulebook.PolicyOptions | None, dataclasses.field(default=None)),
        *map(_field_for, SECTIONS),
    ],
    namespace={"__doc__": "authsrv's configuration file, for `authsrv apply`.", "__pydantic_config__": STRICT},
    frozen=True,
)
"""The policy's options, and a list of inputs for each section."""


@dataclasses.dataclass(frozen=True)
class ParsedFile:
    settings: Any
    """A Configuration, in which what the file leaves out has its default."""
    as_written: dict[str, Any]


@functools.cache
def _adapter(input_type: Any) -> TypeAdapter[Any]:
    return TypeAdapter(input_type)


@functools.cache
def schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | _adapter(Configuration).json_schema()


def export(db: Session) -> str:
    """The same configuration always gives the same text. Secrets and users are not in it."""
    parts = [tomli_w.dumps({"policy": dataclasses.asdict(rulebook.load(db).options)})]
    short_names = resource_names.of_served(db)  # Their URLs are under this issuer, and the file may go to another.
    for section in SECTIONS:
        for stored in section.stored(db).values():
            entry = (section.as_entry or section.as_input)(stored)
            entry = resource_names.translate(entry, lambda url: short_names.get(url, url))
            # tomli_w would write a short list of tables inline. So each is written alone, and given a new header.
            _, _, body = tomli_w.dumps({section.table: _without_defaults(entry)}).partition("\n")
            parts.append(f"[[{section.table}]]\n{body}")
    return "\n".join(parts)


def _without_defaults(settings: Any) -> dict[str, Any]:
    kept = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        is_empty = not value and field.default is not True
        if value != field.default and not is_empty:
            kept[field.name] = value
    return kept


def parse(raw: bytes, name: str) -> ParsedFile:
    table = _as_json_values(tomlfile.loads(raw, name))
    if not table:
        raise InputError(f"{name} is empty")  # A failed export leaves it so, and pruning by it would remove everything.
    _spell_choices(table.get("policy"), rulebook.PolicyOptions)
    for section in SECTIONS:
        entries = table.get(section.table)
        for entry in entries if isinstance(entries, list) else ():
            _spell_choices(entry, section.input)
    try:
        return ParsedFile(_adapter(Configuration).validate_python(table), table)
    except ValidationError as error:
        input_types = [Configuration, rulebook.PolicyOptions, *(section.input for section in SECTIONS)]
        known_keys = [field.name for input_type in input_types for field in dataclasses.fields(input_type)]
        raise InputError(f"{name}: {inputs.explain(error, known_keys)}") from None


def _spell_choices(entry: object, input_type: Any) -> None:
    """In place, give each field that takes one of a few words the word's own spelling, as the command line does."""
    if not isinstance(entry, dict):
        return
    for name, annotation in get_type_hints(input_type).items():
        typed = entry.get(name)
        if get_origin(annotation) is Literal and isinstance(typed, str):
            entry[name] = inputs.find_choice(typed, get_args(annotation)) or typed


def _as_json_values(value: Any) -> Any:
    """Turn TOML's dates into text, and refuse what no database would store."""
    if isinstance(value, dict):
        return {name: _as_json_values(member) for name, member in value.items()}
    if isinstance(value, list):
        return [_as_json_values(member) for member in value]
    if isinstance(value, str) and "\0" in value:
        raise InputError("a value holds a NUL character")
    return value.isoformat() if isinstance(value, date) else value


def apply(op: Operation, file: ParsedFile, *, prune: bool = False) -> Outcome:
    """Make the server match a parsed file. It is one transaction, so a fault anywhere leaves nothing changed."""
    if sum(resource.is_default for resource in file.settings.resource) > 1:
        raise InputError("only one resource may have is_default")
    # What exists is read before anything changes, since applying one section may add to another.
    file = _with_who_may_use(op.db, file)
    urls_by_name = resource_entries.urls_by_short_name(op, file.settings.resource)
    applying = [_Applying(section, dict(section.stored(op.db)), urls_by_name) for section in SECTIONS]
    if file.settings.policy or prune:
        _apply_policy(op, file)
    for part in applying:
        table = part.section.table
        part.put_all(op, getattr(file.settings, table), file.as_written.get(table, []))
    if prune:
        _refuse_pruning_protections(op.db, applying, file)
        for part in reversed(applying):
            part.remove_unlisted(op)
    else:
        op.notes += _notes_on_unlisted(applying)
    return Outcome("Applying the file")


def _with_who_may_use(db: Session, file: ParsedFile) -> ParsedFile:
    """A served resource whose entry does not say who may use it is for admins, as if the entry said that."""
    entries = list(file.settings.resource)
    written = file.as_written.get("resource", [])
    for position, entry in enumerate(entries):
        if "admins_only" not in written[position] and resource_entries.is_for_admins_by_default(db, entry):
            entries[position] = dataclasses.replace(entry, admins_only=True)
    return dataclasses.replace(file, settings=dataclasses.replace(file.settings, resource=entries))


def _apply_policy(op: Operation, file: ParsedFile) -> None:
    stored = op.change.watch_rules().options
    wanted = file.settings.policy or rulebook.PolicyOptions()
    try:
        omissions.refuse_loosening(op.db, stored, wanted, file.as_written.get("policy", {}))
    except InputError as error:
        raise InputError(f"policy: {error}") from None
    if differences.between("policy", "", stored, wanted).fields:
        policy.store_options(op, **dataclasses.asdict(wanted))


def _refuse_pruning_protections(db: Session, applying: list["_Applying"], file: ParsedFile) -> None:
    pruned = {(part.section.table, key) for part in applying for key in part.unlisted}
    for part in applying:
        section = part.section
        if section.table in file.as_written:
            continue
        for stored in part.unlisted.values():
            if section.protects(db, stored) and section.part_of(stored) not in pruned:
                raise InputError(
                    f"the file has no {section.table}, and pruning the {part.name(stored)} would loosen a protection; "
                    f"list what is to stay, or write {section.table} = [] at the top"
                )


@dataclasses.dataclass
class _Applying:
    """One section of a file, as it is being applied."""

    section: Section
    unlisted: dict[Hashable, Any]
    """The stored things that no entry has matched so far."""
    urls_by_short_name: dict[str, str]
    """Of the file's resources, which an entry may name before they are added."""
    listed: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    def name(self, stored: Any) -> str:
        return f"{self.section.table} {self.section.label(stored)}"

    def put_all(self, op: Operation, entries: Sequence[Any], as_written: Sequence[dict[str, Any]]) -> None:
        added = []
        for number, (given, written) in enumerate(zip(entries, as_written, strict=True), 1):
            with self._naming_entry(number, written):
                entry = resource_names.as_urls(op.db, given, self.urls_by_short_name)
                key = self.section.key(op.db, entry, self.unlisted)
                if key not in self.unlisted:
                    added.append((number, key, entry, written))
                self._put(op, key, entry, written)
        unlisted_by_family = defaultdict(list)
        for key, stored in self.unlisted.items():
            unlisted_by_family[self.section.family(key)].append(stored)
        for number, key, entry, written in added:
            for stored in unlisted_by_family[self.section.family(key)]:
                with self._naming_entry(number, written):
                    omissions.refuse_loosening(op.db, self.section.as_input(stored), entry, written)

    @contextmanager
    def _naming_entry(self, number: int, written: dict[str, Any]) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            known_by = next((written[key] for key in ("pattern", "url", "name") if key in written), "")
            hint = f" (That entry is for {text.clean(str(known_by), 100)}.)" if known_by else ""
            raise InputError(f"{self.section.table} {number}: {error}{hint}") from None

    def _put(self, op: Operation, key: Hashable, entry: Any, written: dict[str, Any]) -> None:
        if key in self.listed:
            raise InputError(f"it repeats an earlier {self.section.table}")
        stored = self.unlisted.pop(key, None)
        if stored:
            omissions.refuse_loosening(op.db, self.section.as_input(stored), entry, written)
        self.listed[key] = self.section.put(op, entry, stored)
        op.listed_in_file.add((self.section.table, key))

    def remove_unlisted(self, op: Operation) -> None:
        for stored in self.unlisted.values():
            self.section.remove(op, stored)


def _notes_on_unlisted(applying: list[_Applying]) -> list[str]:
    names = [part.name(stored) for part in applying for stored in part.unlisted.values()]
    if not names:
        return []
    kept = f"{text.count(len(names), 'item')} ({text.clean(', '.join(names), 300)})"
    notes = [f"Not in the file, and kept: {kept}. Pruning would remove them."]
    for part in applying:
        listed = [stored for stored in part.listed.values() if stored]
        notes += filter(None, (part.section.warn_if_kept(stored, listed) for stored in part.unlisted.values()))
    return notes


@dataclass(frozen=True, config=STRICT)
class File:
    toml: Annotated[str, long_text("File", "TOML, as Export gives it.")]
    prune: Annotated[bool, ask("Remove whatever the file leaves out")] = False


def _apply_text(op: Operation, given: File) -> Outcome:
    return apply(op, parse(given.toml.encode(), "the file"), prune=given.prune)


APPLY = Action(
    "configuration/apply", "apply", "Apply a configuration file", "", File, _apply_text, may_need_confirming=True
)
