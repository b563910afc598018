"""The `authsrv user` commands that take a password. The others are generated."""

import sys
from typing import Annotated

import typer

from authsrv.cli import shared
from authsrv.protocol import secret, text
from authsrv.server.manage.base.effects import Outcome
from authsrv.server.manage.base.operation import Operation

PasswordStdin = Annotated[bool, typer.Option("--password-stdin", help="Read the password from standard input.")]


def _password(from_stdin: bool) -> tuple[str, dict[str, str]]:
    """Read or make up a password. Returns its hash, and what to print if it was made up."""
    from authsrv.server.accounts import passwords

    if from_stdin:
        return passwords.make_hash(text.decode_file(sys.stdin.buffer.read(8192)).rstrip("\r\n")), {}
    if sys.stdin.isatty():
        return passwords.make_hash(typer.prompt("Password", hide_input=True, confirmation_prompt=True, err=True)), {}
    made_up = secret.new_id()
    return passwords.make_hash(made_up), {"password": made_up}


def add(
    context: typer.Context,
    name: str,
    admin: Annotated[bool, typer.Option("--admin", help="Give the admin role.")] = False,
    email: str | None = None,
    group: Annotated[list[str] | None, typer.Option(help="A group to join; may be repeated.")] = None,
    password_stdin: PasswordStdin = False,
    json: shared.Json = False,
) -> None:
    """Add a user. Asks for a password; with no terminal, makes one up and prints it."""
    from authsrv.server.manage.people import users

    password_hash, made_up = _password(password_stdin)

    def work(op: Operation) -> Outcome:
        user = users.add(op, name, password_hash, role="admin" if admin else "user", email=email, groups=group or ())
        return Outcome(f"Adding {user.name}", record=users.UserView.record(user) | made_up)

    shared.show_added(shared.perform(context, work), json)


def passwd(context: typer.Context, name: str, password_stdin: PasswordStdin = False, json: shared.Json = False) -> None:
    """Set a user's password, and end their browser sessions."""
    from authsrv.server.manage.people import users

    password_hash, made_up = _password(password_stdin)

    def work(op: Operation) -> Outcome:
        user = users.set_password(op, name, password_hash)
        advice = "The password is changed, and their browser sessions are ended."
        return Outcome("Setting the password", record={"name": user.name} | made_up, advice=advice)

    shared.show_added(shared.perform(context, work), json)
