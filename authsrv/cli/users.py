"""authsrv user"""

import sys
from typing import Annotated

import typer

from authsrv.cli import shared
from authsrv.protocol import secret, text

app = shared.group("People who can sign in.")
PasswordStdin = Annotated[bool, typer.Option("--password-stdin", help="Read the password from standard input.")]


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
    from authsrv.manage import users, views

    password_hash, made_up = _password(password_stdin)
    with shared.transaction(context) as db:
        role = "admin" if admin else "user"
        user = users.add(db, shared.ACTOR, name, password_hash, role=role, email=email, groups=group or ())
        record = views.UserView.model_validate(user).model_dump(mode="json")
    shared.show(record | made_up, json)


@app.command("list")
def list_(context: typer.Context, json: shared.Json = False) -> None:
    """List users."""
    shared.show_listing(context, "users", json, "No users yet. Add one with `authsrv user add NAME`.")


@app.command()
def disable(context: typer.Context, name: str, dry_run: shared.DryRun = False, json: shared.Json = False) -> None:
    """Stop a user from signing in, and end their sessions and grants."""
    from authsrv.manage import users

    with shared.transaction(context, dry_run) as db:
        effect = users.disable(db, shared.ACTOR, name)
    shared.show_effect("Disabling the user", effect, dry_run, json)


@app.command()
def enable(context: typer.Context, name: str) -> None:
    """Let a disabled user sign in again. Their old grants stay ended."""
    from authsrv.manage import users

    with shared.transaction(context) as db:
        users.enable(db, shared.ACTOR, name)
    print("Enabled.")


@app.command()
def remove(context: typer.Context, name: str, dry_run: shared.DryRun = False, json: shared.Json = False) -> None:
    """Delete a user, and end their grants."""
    from authsrv.manage import users

    with shared.transaction(context, dry_run) as db:
        effect = users.remove(db, shared.ACTOR, name)
    shared.show_effect("Removing the user", effect, dry_run, json)


@app.command()
def join(context: typer.Context, name: str, groups: list[str]) -> None:
    """Put a user in groups."""
    from authsrv.manage import users

    with shared.transaction(context) as db:
        users.join(db, shared.ACTOR, name, groups)
    print("Done. Their tokens name the new groups from the next refresh.")


@app.command()
def leave(
    context: typer.Context, name: str, groups: list[str], dry_run: shared.DryRun = False, json: shared.Json = False
) -> None:
    """Take a user out of groups, and end what rested on them."""
    from authsrv.manage import users

    with shared.transaction(context, dry_run) as db:
        effect = users.leave(db, shared.ACTOR, name, groups)
    shared.show_effect("Leaving", effect, dry_run, json)


@app.command()
def passwd(context: typer.Context, name: str, password_stdin: PasswordStdin = False, json: shared.Json = False) -> None:
    """Set a user's password, and end their browser sessions."""
    from authsrv.manage import users

    password_hash, made_up = _password(password_stdin)
    with shared.transaction(context) as db:
        user = users.set_password(db, shared.ACTOR, name, password_hash)
    shared.show({"name": user.name} | made_up, json, "The password is changed, and their browser sessions are ended.")


@app.command()
def recover(
    context: typer.Context,
    name: str,
    remove_factors: Annotated[
        bool, typer.Option("--remove-factors", help="Also remove their passkeys and authenticator app.")
    ] = False,
    unlink: Annotated[bool, typer.Option("--unlink", help="Also unlink their identity providers.")] = False,
    json: shared.Json = False,
) -> None:
    """Void a user's password, and print a one-time link that signs them in."""
    from authsrv.manage import users

    with shared.working(context) as (instance, db):
        issuer = instance.settings.issuer
        link = users.recover(db, shared.ACTOR, issuer, name, remove_factors=remove_factors, unlink=unlink)
    shared.show({"link": link}, json, "It works once, within 3 days.")
