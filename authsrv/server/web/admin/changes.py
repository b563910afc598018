"""Making a change from the console: a form, then a preview of its effect, then the change itself."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any
from urllib.parse import urlencode

from cryptography.exceptions import InvalidTag
from sqlalchemy.orm import Session
from starlette.responses import Response

from authsrv.protocol.errors import InputError, Refusal
from authsrv.protocol.oauth.params import Params
from authsrv.server import resources
from authsrv.server.accounts import sessions
from authsrv.server.accounts.sign_in_methods import signed_out
from authsrv.server.clients import lookup
from authsrv.server.core.records import differences, events
from authsrv.server.core.records.differences import Difference
from authsrv.server.manage.base.effects import Outcome
from authsrv.server.manage.base.kind import Action, Kind
from authsrv.server.manage.base.operation import Operation, Work
from authsrv.server.manage.catalog import ACTIONS, KINDS
from authsrv.server.web import failures, requests, submissions
from authsrv.server.web.admin import forms, pickers
from authsrv.server.web.admin.console import BACK, Staff, page, staff_router
from authsrv.server.web.pages import render
from authsrv.server.web.pages.visitor import Visitor

router = staff_router()
_MAX_SHOWN = 200
_DAMAGED = "this form is damaged, and nothing was saved; open it again"


@dataclass(eq=False)
class _StaleFormError(Exception):
    """The record is no longer as it was when its form was opened."""

    seen: dict[str, Any]
    current: dict[str, Any]
    meanwhile: Difference


class _AskFirstError(Exception):
    """An action that usually has no preview needs one this time."""


class _ActionPages:
    """The pages of one action. `kind` is None for an action that belongs to none, such as applying a file.

    The form of a `change` action carries the record as it was when the form was opened, in the field `seen`.
    The page that led to a form may name itself in `back`, and the admin then returns there.
    """

    def __init__(self, action: Action, kind: Kind | None) -> None:
        self.action = action
        self.section = kind.path if kind else action.path.partition("/")[0]
        self.has_page = kind is not None and kind.has_page

    async def show(self, visitor: Staff) -> Response:
        action = self.action
        query = requests.query(visitor.request)
        values: dict[str, Any] = {name: sent[0] for name, sent in query.values.items()}
        back = query.get("back")
        if not action.current:
            return await self._form(visitor, forms.filled(action.input, values), back=back)
        current = asdict(await visitor.instance.database.read(action.current, values.get(action.key, "")))
        # A link may suggest one more value for a list, as in add_redirect_uris=URI.
        suggested = {
            field.name: [*current[field.name], *query.all(f"add_{field.name}")]
            for field in forms.blank(action.input)
            if field.widget == "lines"
        }
        return await self._form(visitor, forms.filled(action.input, current | suggested), seen=current, back=back)

    async def submit(self, visitor: Staff) -> Response:
        action = self.action
        form = await visitor.form(limit=requests.MAX_ADMIN_BODY)
        fields = [_with_secret(visitor, field, form) for field in forms.posted(action.input, form)]
        seen = self._seen(visitor, form)
        back = form.get("back")
        step = form.get("step")
        show_form = partial(self._form, visitor, fields, seen=seen, back=back)
        if step == "edit":
            submissions.changed_nothing(visitor.request)
            return await show_form()
        try:
            given = forms.parse(action.input, fields)
            outcome = await self._perform(visitor, form, given, seen)
        except _StaleFormError as stale:
            return await self._refuse_stale(visitor, stale, fields, back)
        except (InputError, Refusal) as error:
            if isinstance(error, Refusal) and error.reason == "signed out":
                raise
            return await show_form(400, problem=failures.sentence(error))
        outcome.effect.notes = [forms.in_own_words(note, fields) for note in outcome.effect.notes]
        outcome.headlines = [forms.in_own_words(note, fields) for note in outcome.headlines]
        if outcome.dry_run:
            return await show_form(preview=outcome)
        return await self._finish(visitor, outcome, back, was_previewed=step == "confirm")

    async def _perform(self, visitor: Visitor, form: Params, given: Any, seen: dict[str, Any] | None) -> Outcome:
        """Make the change if the admin has seen its preview, or if it needs none. Otherwise make a dry run."""
        work = partial(self._run, visitor=visitor, given=given, seen=seen)
        actor = events.actor(visitor.signed_in)
        perform = partial(self.action.perform, visitor.instance, actor, given, confirmed=bool(form.get("confirmed")))
        if form.get("step") == "confirm":
            return await perform(work, dry_run=False)
        if not self.action.previewed:
            with suppress(_AskFirstError):
                return await perform(partial(_unless_repeated, work), dry_run=False)
        submissions.changed_nothing(visitor.request)
        return await perform(work, dry_run=True)

    def _seen(self, visitor: Visitor, form: Params) -> dict[str, Any] | None:
        if not form.get("seen"):
            return None
        unsealed = visitor.unseal(form.get("seen"), self.action.path, otherwise="")
        if not unsealed:
            raise InputError(_DAMAGED)
        seen: dict[str, Any] = json.loads(unsealed)
        return seen

    def _run(self, op: Operation, visitor: Visitor, given: Any, seen: dict[str, Any] | None) -> Outcome:
        action = self.action
        # Checked again, since the admin may have been signed out or demoted while the request's body was arriving.
        session = sessions.find(op.db, visitor.device.session_cookie or "")
        if session is None or session.user.role != "admin":
            raise signed_out()
        if action.current and seen is not None:
            current = action.current(op.db, getattr(given, action.key, ""))
            meanwhile = differences.between(self.section, "", seen, current)
            if meanwhile.fields:
                raise _StaleFormError(seen, asdict(current), meanwhile)
        outcome = action.run(op, given)
        if op.lost_secret:
            raise InputError(f"{op.lost_secret} Enter it again")
        return outcome

    async def _refuse_stale(
        self, visitor: Visitor, stale: _StaleFormError, sent: list[forms.Field], back: str | None
    ) -> Response:
        """Show the record as it is now, with this user's own edits on top, so that none of them is lost."""
        fields = forms.merged(self.action.input, original=stale.seen, current=stale.current, sent=sent)
        problem = "Nothing was saved, because this changed after you opened the form. The form now has both changes."
        return await self._form(
            visitor, fields, 409, seen=stale.current, back=back, problem=problem, meanwhile=stale.meanwhile
        )

    async def _form(
        self,
        visitor: Visitor,
        fields: list[forms.Field],
        status: int = 200,
        *,
        seen: dict[str, Any] | None = None,
        back: str | None,
        preview: Outcome | None = None,
        problem: str | None = None,
        meanwhile: Difference | None = None,
    ) -> Response:
        if self.action.current:  # The field that names the thing cannot be changed.
            fields = [replace(field, widget="target") if field.name == self.action.key else field for field in fields]
        if problem:
            problem = forms.in_own_words(problem, fields)
            fields = forms.blamed_by(problem, fields)
        fields = [_without_secret(visitor, field) for field in fields]
        read = visitor.instance.database.read
        mentioned = [field.value for field in fields if field.widget == "target"]
        if preview is None:
            fields = await read(pickers.with_options, fields)
        else:
            mentioned += [difference.name for difference in preview.diff[:_MAX_SHOWN]]
            mentioned += [client.resource or "" for client in preview.effect.clients[:_MAX_SHOWN]]
        return page(
            visitor,
            "change",
            self.section,
            status,
            path=self.action.path,
            action=self.action,
            fields=fields,
            titles={field.name: field.title for field in fields},
            seen=visitor.seal(json.dumps(seen), self.action.path) if seen else None,
            back=back,
            cancel=visitor.unseal(back, BACK, otherwise=f"/admin/{self.section}"),
            preview=preview,
            alternative=ACTIONS.get(preview.alternative) if preview else None,
            max_shown=_MAX_SHOWN,
            names=await read(lookup.names, mentioned),
            servers=await read(resources.by_url, mentioned),
            problem=problem,
            meanwhile=meanwhile,
        )

    async def _finish(self, visitor: Visitor, outcome: Outcome, back: str | None, *, was_previewed: bool) -> Response:
        then = f"/admin/{self.section}"
        if outcome.id and self.has_page:
            then += f"/show?{urlencode({self.action.key: outcome.id})}"
        then = visitor.unseal(back, BACK, otherwise=then)
        notes = [] if was_previewed else outcome.effect.notes
        if outcome.secrets:
            return page(visitor, "secrets", self.section, outcome=outcome, notes=notes, then=then)
        done = f"Done. {outcome.summary}" if outcome.effect.touches_grants else "Done."
        if await visitor.instance.database.read(_has_lost_the_console, visitor):
            return visitor.page("admin/left.html", done=done)
        query = {"done": visitor.seal(done, purpose="done")}
        if notes:
            query["note"] = visitor.seal(" ".join(notes)[:1500], purpose="done")
        return render.go_to(visitor.request, f"{then}{'&' if '?' in then else '?'}{urlencode(query)}")


def _unless_repeated(work: Work, op: Operation) -> Outcome:
    outcome = work(op)
    if op.may_be_repeat:
        raise _AskFirstError
    return outcome


def _has_lost_the_console(db: Session, visitor: Visitor) -> bool:
    session = sessions.find(db, visitor.device.session_cookie or "")
    return session is None or session.user.role == "user"


def _secret_place(visitor: Visitor, field: forms.Field) -> str:
    return f"form {visitor.signed_in.id} {visitor.request.scope['path']} {field.name}"


def _without_secret(visitor: Visitor, field: forms.Field) -> forms.Field:
    """A typed secret goes on to the next page only encrypted."""
    if field.widget != "password" or not field.value:
        return field
    encrypted = visitor.instance.keys.encrypt(field.value.encode(), _secret_place(visitor, field))
    return replace(field, value="", encrypted=encrypted)


def _with_secret(visitor: Visitor, field: forms.Field, form: Params) -> forms.Field:
    encrypted = form.get(f"{field.name}_encrypted")
    if field.widget != "password" or field.value or not encrypted:
        return field
    try:
        return replace(field, value=visitor.instance.keys.decrypt(encrypted, _secret_place(visitor, field)).decode())
    except (InvalidTag, ValueError):
        raise InputError(_DAMAGED) from None


_KIND_OF = {action.path: kind for kind in KINDS.values() for action in kind.actions}
for _path, _action in ACTIONS.items():
    _pages = _ActionPages(_action, _KIND_OF.get(_path))
    router.add_api_route(f"/do/{_path}", _pages.show)
    router.add_api_route(f"/do/{_path}", _pages.submit, methods=["POST"])
