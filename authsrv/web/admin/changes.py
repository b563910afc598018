"""Making a change from the console: a form, then its effect, then the change itself."""

from dataclasses import asdict, replace
from urllib.parse import urlencode

from starlette.responses import Response

from authsrv.core.records import events
from authsrv.manage import actions
from authsrv.manage.effects import Outcome
from authsrv.manage.named import KINDS
from authsrv.protocol.errors import InputError, Refusal
from authsrv.web import failures, requests
from authsrv.web.admin import forms
from authsrv.web.admin.console import Staff, page, router
from authsrv.web.pages import render
from authsrv.web.pages.visitor import Visitor

_SECTIONS = {"policy": "rules"}
# The parameter that names a thing on its own page.
_KEYS = {"resources": "url", "clients": "client_id", "users": "name"}
_NAMED = {f"{table}s": "name" for table in KINDS}


def _section(path: str) -> str:
    name = path.partition("/")[0]
    return _SECTIONS.get(name, name)


def _form(
    visitor: Visitor, path: str, fields: list[forms.Field], preview: Outcome | None = None, problem: str | None = None
) -> Response:
    if actions.ACTIONS[path].current:
        fields = [
            replace(one, widget="target") if one.name == (_KEYS | _NAMED).get(_section(path)) else one for one in fields
        ]
    values = {"path": path, "action": actions.ACTIONS[path], "fields": fields, "preview": preview, "problem": problem}
    return page(visitor, "change", _section(path), 400 if problem else 200, **values)


def _add(path: str, action: actions.Action) -> None:
    async def show(visitor: Staff) -> Response:
        asked = {name: values[0] for name, values in requests.query(visitor.request).values.items()}
        key = (_KEYS | _NAMED).get(_section(path), "")
        now = (
            await visitor.instance.database.read(action.current, {key: asked.get(key, "")}) if action.current else None
        )
        return _form(visitor, path, forms.filled(action.input, asdict(now) if now else asked))

    async def submit(visitor: Staff) -> Response:
        form = await visitor.form(limit=requests.MAX_ADMIN_BODY)
        # An unticked checkbox is not sent, so here a missing field is empty rather than at its default.
        fields = forms.filled(action.input, {one.name: form.get(one.name) for one in forms.blank(action.input)})
        if form.get("step") == "edit":
            return _form(visitor, path, fields)
        dry_run = action.previewed and form.get("step") != "confirm"
        try:
            given = forms.parse(action.input, fields)
            outcome = await actions.perform(
                visitor.instance, events.actor(visitor.signed_in), path, given, dry_run=dry_run
            )
        except (InputError, Refusal) as error:
            return _form(visitor, path, fields, problem=failures.sentence(error))
        return _form(visitor, path, fields, outcome) if dry_run else _finish(visitor, path, outcome)

    router.add_api_route(f"/do/{path}", show)
    router.add_api_route(f"/do/{path}", submit, methods=["POST"])


def _finish(visitor: Visitor, path: str, outcome: Outcome) -> Response:
    section = _section(path)
    at = {_KEYS[section]: outcome.id} if outcome.id and section in _KEYS else {}
    back = f"/admin/{section}{'/show' if at else ''}"
    if outcome.secrets:
        return page(visitor, "secrets", section, outcome=outcome, back=f"{back}?{urlencode(at)}")
    done = f"Done. {outcome.summary}" if outcome.effect.grants_ended else "Done."
    done = " ".join([done, *outcome.effect.notes * (not actions.ACTIONS[path].previewed)])
    return render.go_to(visitor.request, f"{back}?{urlencode(at | {'done': visitor.seal(done, purpose='done')})}")


for _path, _action in actions.ACTIONS.items():
    _add(_path, _action)

__all__ = ["router"]
