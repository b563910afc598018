"""authsrv user"""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from authsrv.cli import shared
from authsrv.protocol import secret, text

if TYPE_CHECKING:
    from authsrv.core.models import User

app = shared.group("People who can sign in.")
PasswordStdin = Annotated[bool, typer.Option("--password-stdin", help="Read the password from standard input.")]


def _record(user: "User") -> dict[str, object]:
    facts: dict[str, object] = {
        "email": user.email,
        "role": user.role,
        "groups": user.groups,
        "disabled": user.disabled,
    }
    return {"name": user.name, "id": user.id, **facts}


def _password(from_stdin: bool) -> tuple[str, dict[str, str]]:
    """The hash, and the password itself if we had to make it up."""
    from authsrv.accounts import passwords

    if from_stdin:
        return passwords.make_hash(text.decode_file(sys.stdin.buffer.read(8192)).rstrip("\r\n")), {}
    if sys.stdin.isatty():
        return passwords.make_hash(typer.prompt("Password", hide_input=True, confirmation_prompt=True, err=True)), {}
    made_up = secret.new_id()
    return passwords.make_hash(made_up), {"password": made_up}


@app.command()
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
    from authsrv.manage import users

    password_hash, made_up = _password(password_stdin)
    with shared.transaction(context) as db:
        role = "admin" if admin else "user"
        record = _record(users.add(db, shared.ACTOR, name, password_hash, role=role, email=email, groups=group or ()))
    shared.show(record | made_up, json)


@app.command("list")
def list_(context: typer.Context, json: shared.Json = False) -> None:
    """List users."""
    from authsrv.manage import users

    with shared.snapshot(context) as db:
        records = [_record(user) for user in users.every(db)]
    shared.show_list(records, json, "No users yet. Add one with `authsrv user add NAME`.")


@app.command()
def disable(context: typer.Context, name: str) -> None:
    """Stop a user from signing in, and end their sessions and grants."""
    from authsrv.manage import users

    with shared.transaction(context) as db:
        ended = users.disable(db, shared.ACTOR, name)
    print(f"Disabled. Ended {text.count(len(ended), 'grant')}.")


@app.command()
def passwd(context: typer.Context, name: str, password_stdin: PasswordStdin = False, json: shared.Json = False) -> None:
    """Set a user's password, and end their browser sessions."""
    from authsrv.manage import users

    password_hash, made_up = _password(password_stdin)
    with shared.transaction(context) as db:
        user = users.set_password(db, shared.ACTOR, name, password_hash)
    shared.show({"name": user.name} | made_up, json, "The password is changed, and their browser sessions are ended.")
