"""Calling a function of `authsrv.manage` directly, which is quicker than the command line for arranging a test."""

from authsrv.server.manage.base import operation
from authsrv.server.manage.base.effects import Outcome


def manage(instance, function, *args, **kwargs):
    """Run it as an operator's action, revocations included, and return what it returns."""
    returned = []

    def work(op):
        returned.append(function(op, *args, **kwargs))
        return returned[0] if isinstance(returned[0], Outcome) else Outcome("Arranging a test")

    operation.perform_now(instance, "test", work)
    return returned[0]
