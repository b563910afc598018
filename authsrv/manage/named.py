"""The kinds of thing that an operator names and describes whole. Console, API, CLI and `apply` treat them alike."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from authsrv.core.db.models import Provider, Service, Workload
from authsrv.core.keys import Keys
from authsrv.manage import inputs, providers, services, workloads
from authsrv.manage.effects import Effect
from authsrv.protocol import text
from authsrv.protocol.errors import InputError, NotFoundError


@dataclass(frozen=True)
class Kind:
    noun: str
    model: Any
    wanted: Any
    as_wanted: Callable[[Any], Any]
    put: Callable[[Session, str, Keys, Any], Effect]
    remove: Callable[[Session, str, str], Effect]

    @property
    def one(self) -> str:
        return f"{'an' if self.noun[0] in 'aeiou' else 'a'} {self.noun}"

    def every(self, db: Session) -> dict[str, Any]:
        return {row.name: row for row in db.scalars(select(self.model).order_by(self.model.name))}

    def current(self, db: Session, name: str) -> Any:
        known = self.every(db)
        if name.strip().lower() not in known:
            raise NotFoundError(f"there is no {self.noun} {text.clean(name, 60)!r}.{text.did_you_mean(name, known)}")
        return self.as_wanted(known[name.strip().lower()])

    def add(self, db: Session, actor: str, vault: Keys, wanted: Any) -> Effect:
        if inputs.check_name(self.one, wanted.name) in self.every(db):
            raise InputError(f"there is already {self.one} {wanted.name.strip()!r}")
        return self.put(db, actor, vault, wanted)

    def change(self, db: Session, actor: str, vault: Keys, name: str, /, **changes: Any) -> Effect:
        return self.put(db, actor, vault, replace(self.current(db, name), **changes))


KINDS = {
    "provider": Kind(
        "identity provider", Provider, providers.NewProvider, providers.as_wanted, providers.put, providers.remove
    ),
    "service": Kind("service", Service, services.NewService, services.as_wanted, services.put, services.remove),
    "workload": Kind("workload", Workload, workloads.NewWorkload, workloads.as_wanted, workloads.put, workloads.remove),
}
