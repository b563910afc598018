"""The client secret of the app that an operator registered at an identity provider or a service."""

from authsrv.server.core.db.models import Provider, Service
from authsrv.server.core.records.differences import SecretChange
from authsrv.server.manage.base.operation import Operation


def store(
    op: Operation, row: Provider | Service, typed: str, place: str, *, redirected: bool
) -> dict[str, SecretChange]:
    """Store a new secret if one was typed, and return what became of the secret, for the difference.

    `redirected` means that it would now be sent somewhere else. The stored one is then erased, or whoever can change
    the settings could have it sent to themselves.
    """
    had_one = row.secret_encrypted is not None
    if typed.strip():
        row.secret_encrypted = op.instance.keys.encrypt(typed.strip().encode(), place)
        return {"client_secret": "replaced" if had_one else "set"}
    if not (had_one and redirected):
        return {}
    row.secret_encrypted = None
    if not getattr(row, "api_key", False):
        op.lost_secret = f"The stored client secret of {row.label} is never sent to a new address, or with a new id."
    return {"client_secret": "removed"}
