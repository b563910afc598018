"""Making a change from the console: a form, then a preview of its effect, then the change itself."""

from dataclasses import asdict, replace
from urllib.parse import urlencode

from starlette.responses import Response

from authsrv.core.records import events
from authsrv.manage.base.effects import Outcome
from authsrv.manage.base.kind import Action, Kind
from authsrv.manage.catalog import ACTIONS, KINDS
from authsrv.protocol.errors import InputError, Refusal
from authsrv.web import failures, requests
from authsrv.web.admin import forms
from authsrv.web.admin.console import Staff, page, router
from authsrv.web.pages import render
from authsrv.web.pages.visitor import Visitor

__all__ = ["router"]


class _ActionPages:
    """The pages of one action. `kind` is None for an action that belongs to none, such as applying a file."""

    def __init__(self, action: Action, kind: Kind | None) -> None:
        self.action = action
        self.section = kind.path if kind else action.path.partition("/")[0]
        self.key = kind.key if kind else ""
        self.has_page = kind is not None and kind.has_page

    async def show(self, visitor: Staff) -> Response:
        values = {name: sent[0] for name, sent in requests.query(visitor.request).values.items()}
        if self.action.current:
            values = asdict(await visitor.instance.database.read(self.action.current, values.get(self.key, "")))
        return self._form(visitor, forms.filled(self.action.input, values))

    async def submit(self, visitor: Staff) -> Response:
        action = self.action
        form = await visitor.form(limit=requests.MAX_ADMIN_BODY)
        # An unticked checkbox is not sent, so here a missing field is empty rather than at its default.
        fields = forms.filled(action.input, {field.name: form.get(field.name) for field in forms.blank(action.input)})
        if form.get("step") == "edit":
            return self._form(visitor, fields)
        dry_run = action.previewed and form.get("step") != "confirm"
        try:
            given = forms.parse(action.input, fields)
            outcome = await action.perform(visitor.instance, events.actor(visitor.signed_in), given, dry_run=dry_run)
        except (InputError, Refusal) as error:
            return self._form(visitor, fields, problem=failures.sentence(error))
        return self._form(visitor, fields, preview=outcome) if dry_run else self._finish(visitor, outcome)

    def _form(
        self, visitor: Visitor, fields: list[forms.Field], preview: Outcome | None = None, problem: str | None = None
    ) -> Response:
        if self.action.current:  # The field that names the thing cannot be changed.
            fields = [replace(field, widget="target") if field.name == self.key else field for field in fields]
        status = 400 if problem else 200
        return page(
            visitor,
            "change",
            self.section,
            status,
            path=self.action.path,
            action=self.action,
            fields=fields,
            preview=preview,
            problem=problem,
        )

    def _finish(self, visitor: Visitor, outcome: Outcome) -> Response:
        back = f"/admin/{self.section}"
        query = {}
        if outcome.id and self.has_page:
            back += "/show"
            query[self.key] = outcome.id
        if outcome.secrets:
            return page(visitor, "secrets", self.section, outcome=outcome, back=f"{back}?{urlencode(query)}")
        effect = outcome.effect
        said = ["Done."]
        if effect.grants_ended or effect.grants_narrowed or effect.grants_renewed:
            said.append(outcome.summary)
        if not self.action.previewed:  # Otherwise the preview has shown the notes.
            said += effect.notes
        query["done"] = visitor.seal(" ".join(said), purpose="done")
        return render.go_to(visitor.request, f"{back}?{urlencode(query)}")


_KIND_OF = {action.path: kind for kind in KINDS.values() for action in kind.actions}
for _path, _action in ACTIONS.items():
    _pages = _ActionPages(_action, _KIND_OF.get(_path))
    router.add_api_route(f"/do/{_path}", _pages.show)
    router.add_api_route(f"/do/{_path}", _pages.submit, methods=["POST"])
