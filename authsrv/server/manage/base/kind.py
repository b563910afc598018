"""How a kind of thing is declared. The console's forms, the API and the commands are all made from this."""

import inspect
from collections.abc import Callable, Coroutine, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from pydantic import ValidationError
from sqlalchemy.orm import Session

from authsrv.server.core.instance import Instance
from authsrv.server.manage.base import inputs, operation, resource_names
from authsrv.server.manage.base.effects import Outcome
from authsrv.server.manage.base.listing import Listing
from authsrv.server.manage.base.operation import Operation, Work

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Action:
    path: str
    """Under /admin/do in the console, and under the API's prefix."""
    command: str
    """Its name on the command line, after the kind's."""
    title: str
    help: str
    input: Any
    """A dataclass whose fields are declared with `inputs`."""
    run: Callable[[Operation, Any], Outcome]
    previewed: bool = True
    """The console shows its effect, and asks, before it is carried out."""
    current: Callable[[Session, str], Any] | None = None
    """For an action that replaces a thing's settings: given the thing's key, what they are now."""
    arguments: Sequence[str] | None = None
    """The fields that the command takes by position. By default it is the first field."""
    afterwards: Callable[[Instance, Any], Coroutine[Any, Any, None]] | None = None
    """Whatever needs the network. It runs after the commit, and not in a dry run."""
    command_line_only: bool = False
    has_command: bool = True
    """False for a shorter form of another action, which the command line does not need."""
    may_need_confirming: bool = False
    """It takes --confirm, for `Operation.require_confirmation`."""
    key: str = ""
    """The input field that names the thing acted on."""

    async def perform(
        self, instance: Instance, actor: str, given: Any, work: Work, *, dry_run: bool, confirmed: bool
    ) -> Outcome:
        """`work` calls `run`, after whichever checks the caller needs in the same transaction."""
        outcome = await operation.perform(instance, actor, work, dry_run=dry_run, confirmed=confirmed)
        if self.afterwards and not dry_run:
            await self.afterwards(instance, given)
        return outcome

    def input_from(self, db: Session, given: Mapping[str, Any]) -> Any:
        """Make the input from some of its fields. The others keep their present values, or else their defaults."""
        try:
            if self.current:
                return replace(self.current(db, given.get(self.key, "")), **given)
            return self.input(**given)
        except ValidationError as error:
            raise inputs.explain(error, []) from None


@dataclass(frozen=True)
class Section:
    """How a kind is written in the file of `authsrv export` and `authsrv apply`."""

    table: str
    input: Any
    stored: Callable[[Session], Mapping[Any, Any]]
    """Everything that exists, by key, in the order of export."""
    key: Callable[[Session, Any, Mapping[Any, Any]], Hashable]
    """The key of an entry in the file. It is also given the stored things that no earlier entry has matched."""
    as_input: Callable[[Any], Any]
    label: Callable[[Any], str]
    put: Callable[[Operation, Any, Any], Any]
    """Given an entry and the stored thing or None, make the one match the other. Returns what is then stored."""
    remove: Callable[[Operation, Any], object]
    warn_if_kept: Callable[[Any, Sequence[Any]], str | None] = lambda stored, listed: None
    """Given a stored thing that the file leaves out, and the things that it lists."""
    protects: Callable[[Session, Any], bool] = lambda db, stored: False
    """Whether removing this thing would loosen a protection. A file that lacks the whole table cannot prune it."""
    part_of: Callable[[Any], tuple[str, Hashable] | None] = lambda stored: None
    """The table and key of the thing that it is removed with."""
    family: Callable[[Any], Hashable] = lambda key: key
    """For a key that holds limits too, the rest of it. A new entry may be a stored one whose limits were left out."""
    as_entry: Callable[[Any], Any] | None = None
    """For the export, if that differs from `as_input`."""


@dataclass
class Kind:
    path: str
    """Its place in the console and the API. Its list is shown by the template admin/PATH.html."""
    help: str
    listing: Listing
    key: str = ""
    """The input field that names one of them."""
    has_page: bool = False
    """Each one has a page of its own in the console."""
    section: Section | None = None
    actions: list[Action] = field(default_factory=list)

    def action(self, verb: str, title: str, *, command: str = "", path: str = "", **options: Any) -> Callable[[F], F]:
        """Declare a function `(op, given) -> Outcome`. Its docstring is the command's help.

        The annotation of `given` is the action's input. `options` are further fields of Action.
        """

        def declare(run: F) -> F:
            default_path = self.path if verb == "add" else f"{self.path}/{verb}"
            default_command = "set" if verb == "change" else verb
            self.actions.append(
                Action(
                    path=path or default_path,
                    command=command or default_command,
                    title=title,
                    help=inspect.getdoc(run) or f"{title}.",
                    input=run.__annotations__["given"],
                    run=lambda op, given: run(op, resource_names.as_urls(op.db, given)),
                    key=self.key,
                    **options,
                )
            )
            return run

        return declare

    def action_on(self, target: Any, verb: str, title: str, doing: str, **options: Any) -> Callable[[F], F]:
        """Declare a function `(op, name)` that needs only the name of one thing, which is `target`'s only field.

        `doing` starts the sentence that tells its effect. {} stands for what the function returns, or else the name.
        """

        def declare(function: F) -> F:
            def run(op: Operation, given: Any) -> Outcome:
                name = getattr(given, fields(given)[0].name)
                return Outcome(doing.format(function(op, name) or name))

            run.__annotations__["given"] = target
            run.__doc__ = function.__doc__
            self.action(verb, title, **options)(run)
            return function

        return declare
