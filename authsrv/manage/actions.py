"""Every change that the console and the API can make. Each is declared here once, and both are built from the table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass as plain_dataclass
from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic.dataclasses import dataclass
from sqlalchemy.orm import Session

from authsrv import resources as known_resources
from authsrv.accounts import users as known_users
from authsrv.clients import lookup, rulebook
from authsrv.core.instance import Instance
from authsrv.manage import (
    api_keys,
    clients,
    configuration,
    grants,
    groups,
    keys,
    named,
    policy,
    resources,
    reviews,
    users,
    webhooks,
)
from authsrv.manage.effects import Effect, Outcome
from authsrv.manage.inputs import STRICT, ask, long_text, target
from authsrv.oauth import fetching
from authsrv.protocol.errors import InputError, Refusal


@plain_dataclass(frozen=True)
class Doing:
    db: Session
    actor: str
    instance: Instance


@plain_dataclass(frozen=True)
class Action:
    title: str
    input: Any
    run: Callable[[Doing, Any], Outcome]
    previewed: bool
    """The console shows its effect, and asks, before making it."""
    current: Callable[[Session, dict[str, str]], Any] | None
    """For an action that replaces a thing's settings: what they are now."""


ACTIONS: dict[str, Action] = {}
_Run = Callable[[Doing, Any], Outcome]


def action(
    path: str, title: str, *, previewed: bool = True, current: Callable[[Session, dict[str, str]], Any] | None = None
) -> Callable[[_Run], _Run]:
    def register(run: _Run) -> _Run:
        ACTIONS[path] = Action(title, run.__annotations__["given"], run, previewed, current)
        return run

    return register


async def perform(instance: Instance, actor: str, path: str, given: Any, *, dry_run: bool) -> Outcome:
    def run(db: Session) -> Outcome:
        outcome = ACTIONS[path].run(Doing(db, actor, instance), given)
        if dry_run:
            db.rollback()
            outcome.secrets, outcome.dry_run = {}, True
        return outcome

    outcome = await instance.database.write(run)
    if ACTIONS[path].run is refetch_client and not dry_run:
        try:
            await fetching.freshen_document(instance, given.client_id.strip())
        except Refusal as refusal:
            raise InputError(f"{refusal.description} {refusal.detail} {refusal.remedy}") from None
    return outcome


@dataclass(frozen=True, config=STRICT)
class Nothing:
    pass


@dataclass(frozen=True, config=STRICT)
class ByUrl:
    url: Annotated[str, target("Resource")]


@dataclass(frozen=True, config=STRICT)
class ByClient:
    client_id: Annotated[str, target("Client")]


@dataclass(frozen=True, config=STRICT)
class ByName:
    name: Annotated[str, target("Name")]


@dataclass(frozen=True, config=STRICT)
class ById:
    id: Annotated[str, target("Id")]


@dataclass(frozen=True, config=STRICT)
class Pin(ByClient):
    document: Annotated[str, long_text("Document", "Its JSON. Leave it empty to freeze the copy last fetched.")] = ""


Revoke = Annotated[bool, ask("Revoke what was issued with the old secret or key", "Tick this if it has leaked.")]


@dataclass(frozen=True, config=STRICT)
class ResourceRotation(ByUrl):
    revoke: Revoke = False


@dataclass(frozen=True, config=STRICT)
class ClientChange(clients.StaticClient):
    revoke: Revoke = False


@dataclass(frozen=True, config=STRICT)
class Rotation(ByClient):
    keep_old: Annotated[str, ask("Keep the old one working for", "Such as 7d. Empty stops it at once.")] = ""
    revoke: Revoke = False


@dataclass(frozen=True, config=STRICT)
class Approval(ByClient):
    trust: Annotated[bool, ask("Trust it", "Consent then says so, and is remembered.")] = False
    version: Annotated[str, target("Version of the request")] = ""


@dataclass(frozen=True, config=STRICT)
class Person:
    name: Annotated[str, ask("User name")]
    email: Annotated[str, ask("Email")] = ""
    role: Annotated[Literal["user", "viewer", "admin"], ask("Role", "A viewer can read the console.")] = "user"
    groups: Annotated[Sequence[str], ask("Groups")] = ()


@dataclass(frozen=True, config=STRICT)
class Recovery(ByName):
    remove_factors: Annotated[bool, ask("Remove their passkeys and authenticator app", "Be sure of who is asking.")] = (
        False
    )
    unlink: Annotated[bool, ask("Unlink their identity providers", "That ends the grants made through those.")] = False


@dataclass(frozen=True, config=STRICT)
class File:
    toml: Annotated[str, long_text("File", "TOML, as Export gives it.")]
    prune: Annotated[bool, ask("Remove whatever the file leaves out")] = False


def _simple(
    path: str, title: str, kind: Any, doing: str, change: Callable[..., Effect | None], previewed: bool = True
) -> None:
    """An action that calls `change` with the name of one thing."""

    def run(now: Doing, given: Any) -> Outcome:
        name = getattr(given, fields(given)[0].name)
        return Outcome(doing.format(name), change(now.db, now.actor, name) or Effect())

    ACTIONS[path] = Action(title, kind, run, previewed, None)


_simple("resources/remove", "Remove the resource", ByUrl, "Removing {}", resources.remove)
_simple("clients/remove", "Remove the client", ByClient, "Removing {}", clients.remove)
_simple("clients/disable", "Disable the client", ByClient, "Disabling {}", clients.disable)
_simple("clients/enable", "Enable the client", ByClient, "Enabling {}", clients.enable, previewed=False)
_simple("clients/unpin", "Unpin the document", ByClient, "Fetching {} again from now on", clients.unpin)
_simple(
    "clients/retire-secret", "Stop the old secret", ByClient, "Stopping the old secret of {}", clients.retire_secret
)
_simple("rules/remove", "Remove the rule", ById, "Removing the rule", policy.remove)
_simple("reviews/reject", "Reject the client", ByClient, "Denying {} for every resource", reviews.reject)
_simple("users/disable", "Disable the user", ByName, "Disabling {} signs them out, and", users.disable)
_simple("users/enable", "Enable the user", ByName, "Enabling {}", users.enable, previewed=False)
_simple("users/remove", "Remove the user", ByName, "Removing {} for good", users.remove)
_simple("groups/remove", "Remove the group", ByName, "Removing {} takes every member out of it, and", groups.remove)
_simple("api-keys/remove", "Remove the API key", ByName, "Removing {} stops whatever uses it, and", api_keys.remove)
_simple("webhooks/remove", "Remove the webhook", ById, "Removing it drops its unsent messages, and", webhooks.remove)
_simple("webhooks/test", "Send a test", ById, "Queueing a test message", webhooks.send_test, previewed=False)


@action("resources", "Add a resource", previewed=False)
def add_resource(now: Doing, given: resources.NewResource) -> Outcome:
    resource, secret = resources.add(now.db, now.actor, given)
    return Outcome(f"Adding {resource.url}", id=resource.url, secrets={"secret": secret})


@action(
    "resources/change",
    "Change the resource",
    current=lambda db, at: resources.as_wanted(known_resources.named(db, at["url"])),
)
def change_resource(now: Doing, given: resources.NewResource) -> Outcome:
    changes = {field.name: getattr(given, field.name) for field in fields(given) if field.name != "url"}
    return Outcome(f"Changing {given.url}", resources.change(now.db, now.actor, given.url, **changes), id=given.url)


@action("resources/rotate-secret", "Replace the resource's secret")
def rotate_resource_secret(now: Doing, given: ResourceRotation) -> Outcome:
    secret, effect = resources.rotate_secret(now.db, now.actor, given.url, revoke=given.revoke)
    secrets = {"secret": secret}
    return Outcome("Replacing the secret stops the old one at once, and", effect, id=given.url, secrets=secrets)


@action("clients", "Add a static client", previewed=False)
def add_client(now: Doing, given: clients.StaticClient) -> Outcome:
    client, secret = clients.add(now.db, now.actor, given)
    return Outcome(f"Adding {client.name}", id=client.id, secrets={"client_secret": secret} if secret else {})


@action(
    "clients/change", "Change the client", current=lambda db, at: clients.as_wanted(lookup.named(db, at["client_id"]))
)
def change_client(now: Doing, given: ClientChange) -> Outcome:
    return Outcome(
        f"Changing {given.name}", clients.change(now.db, now.actor, given, revoke=given.revoke), id=given.client_id
    )


@action("clients/rotate-secret", "Replace the client's secret")
def rotate_client_secret(now: Doing, given: Rotation) -> Outcome:
    secret, effect = clients.rotate_secret(now.db, now.actor, given.client_id, given.keep_old, revoke=given.revoke)
    secrets = {"client_secret": secret}
    when = f"after {given.keep_old}" if given.keep_old.strip() else "at once"
    return Outcome(f"Replacing the secret stops the old one {when}, and", effect, id=given.client_id, secrets=secrets)


@action("clients/pin", "Pin the document", previewed=False)
def pin_client(now: Doing, given: Pin) -> Outcome:
    pasted = given.document.encode() if given.document.strip() else None
    client = clients.pin(now.db, now.actor, now.instance.settings.issuer, given.client_id, pasted)
    return Outcome(f"Pinning {client.id}", id=client.id)


@action("clients/refetch", "Fetch the document now", previewed=False)
def refetch_client(now: Doing, given: ByClient) -> Outcome:
    clients.mark_stale(now.db, now.actor, given.client_id)
    return Outcome("Fetching the document", id=given.client_id)


@action("rules", "Add a rule")
def add_rule(now: Doing, given: policy.NewRule) -> Outcome:
    rule, effect = policy.add(now.db, now.actor, given)
    return Outcome(f"Adding the rule {rule}", effect, id=rule.id)


@action("policy/change", "Change the default and switches", current=lambda db, _: rulebook.load(db).options)
def change_policy(now: Doing, given: rulebook.Options) -> Outcome:
    return Outcome("Changing the policy", policy.set_options(now.db, now.actor, given))


@action("policy/registration-token", "Make a registration token")
def new_registration_token(now: Doing, given: Nothing) -> Outcome:
    token = policy.new_registration_token(now.db, now.actor)
    return Outcome("Making a token stops any earlier one, and", secrets={"token": token})


@action("reviews/approve", "Approve the client")
def approve(now: Doing, given: Approval) -> Outcome:
    return Outcome(
        f"Approving {given.client_id}",
        reviews.approve(now.db, now.actor, given.client_id, trust=given.trust, seen=given.version),
    )


@action("users", "Invite a user", previewed=False)
def invite(now: Doing, given: Person) -> Outcome:
    user = users.add(now.db, now.actor, given.name, None, role=given.role, email=given.email, groups=given.groups)
    link = users.reset(now.db, now.actor, now.instance.settings.issuer, user.name)
    return Outcome(f"Inviting {user.name}", id=user.name, secrets={"link": link})


def _person(db: Session, at: dict[str, str]) -> Person:
    user: Any = known_users.require(db, at["name"])
    return Person(user.name, user.email or "", user.role, user.groups)


@action("users/change", "Change the user", current=_person)
def change_user(now: Doing, given: Person) -> Outcome:
    effect = users.change(now.db, now.actor, given.name, given.role, given.email)
    effect.add(users.set_groups(now.db, now.actor, given.name, given.groups))
    return Outcome(f"Changing {given.name}", effect, id=given.name)


@action("users/reset", "Reset the password")
def reset_user(now: Doing, given: ByName) -> Outcome:
    link = users.reset(now.db, now.actor, now.instance.settings.issuer, given.name)
    doing = f"Resetting voids the password of {given.name}, signs them out, makes a one-time link, and"
    return Outcome(doing, id=given.name, secrets={"link": link})


@action("users/recover", "Recover the account")
def recover_user(now: Doing, given: Recovery) -> Outcome:
    options = {"remove_factors": given.remove_factors, "unlink": given.unlink}
    link = users.recover(now.db, now.actor, now.instance.settings.issuer, given.name, **options)
    doing = f"Recovering voids the password of {given.name} and what you ticked, makes a one-time link, and otherwise"
    return Outcome(doing, id=given.name, secrets={"link": link})


def _add_named(path: str, kind: named.Kind) -> None:
    def add(now: Doing, given: Any) -> Outcome:
        effect = kind.add(now.db, now.actor, now.instance.keys, given)
        return Outcome(f"Adding {given.name}", effect, id=given.name.strip().lower())

    def change(now: Doing, given: Any) -> Outcome:
        effect = kind.change(now.db, now.actor, now.instance.keys, given.name, **vars(given))
        return Outcome(f"Changing {given.name}", effect, id=given.name.strip().lower())

    ACTIONS[path] = Action(f"Add {kind.one}", kind.wanted, add, False, None)
    title = f"Change the {kind.noun}"
    ACTIONS[f"{path}/change"] = Action(title, kind.wanted, change, True, lambda db, at: kind.current(db, at["name"]))
    _simple(f"{path}/remove", f"Remove the {kind.noun}", ByName, "Removing {}", kind.remove)


for _name, _kind in named.KINDS.items():
    _add_named(f"{_name}s", _kind)


@action("groups", "Add a group", previewed=False)
def put_group(now: Doing, given: groups.NewGroup) -> Outcome:
    groups.put(now.db, now.actor, given)
    return Outcome(f"Adding {given.name}")


@action("grants/revoke", "Revoke grants")
def revoke_grants(now: Doing, given: grants.Which) -> Outcome:
    return Outcome("Revoking", grants.revoke(now.db, now.actor, given))


@action("signing-keys/rotate", "Rotate the signing key")
def rotate_key(now: Doing, given: Nothing) -> Outcome:
    kid = keys.rotate(now.db, now.actor, now.instance.keys)
    return Outcome("Publishing a new key, which signs from 15 minutes on, fails no token and", id=kid)


@action("signing-keys/revoke", "Revoke the signing key")
def revoke_key(now: Doing, given: ById) -> Outcome:
    keys.revoke(now.db, now.actor, now.instance.keys, given.id)
    return Outcome("Revoking the key voids every access token that it signed, so that clients refresh, and")


@action("api-keys", "Add an API key", previewed=False)
def add_api_key(now: Doing, given: api_keys.NewApiKey) -> Outcome:
    return Outcome(f"Adding {given.name}", secrets={"key": api_keys.add(now.db, now.actor, given)})


@action("webhooks", "Add a webhook", previewed=False)
def add_webhook(now: Doing, given: webhooks.NewWebhook) -> Outcome:
    webhook_id, secret = webhooks.add(now.db, now.actor, now.instance.keys, given)
    return Outcome("Adding the webhook", id=webhook_id, secrets={"secret": secret})


@action("configuration/apply", "Apply a configuration file")
def apply_file(now: Doing, given: File) -> Outcome:
    return configuration.apply(
        now.db, now.actor, now.instance.keys, configuration.parse(given.toml.encode(), "the file"), prune=given.prune
    )
