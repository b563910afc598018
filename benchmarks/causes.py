"""Every way in which a token can be revoked, for the test that each reaches a guard and the benchmark of how fast."""

import secrets
from types import SimpleNamespace

from authsrv.server.manage.apps import clients, policy
from authsrv.server.manage.people import users
from authsrv.server.manage.records import grants
from authsrv.server.manage.system import keys
from tests.support.people import PASSWORD, Person
from tests.support.sdk import static_app


async def arrange(live, http, url, name):
    """A user of their own, connected through a client of its own that only their group may use."""
    user = f"{name} {secrets.token_hex(2)}"
    app = static_app(live, http(), url)
    live.add_user(user, groups=["staff"])
    live.manage(policy.add, policy.NewRule(app.id, "trust", groups=["staff"]))
    return SimpleNamespace(live=live, user=user, app=app, tokens=await app.connect(Person(http(), user, PASSWORD)))


def by_admin(function, arguments):
    async def cause(case):
        case.live.manage(function, *arguments(case))

    return cause


async def reuse(case):
    for _ in range(2):
        await case.app.refresh(case.tokens)


async def withdraw_key(case):
    case.live.manage(lambda op: keys.revoke(op, keys.every(op.db)[0].kid))


CAUSES = {
    "token revoked": lambda case: case.app.post("/revoke", token=case.tokens["access_token"]),
    "grant revoked": by_admin(grants.revoke, lambda case: [grants.Which(user=case.user)]),
    "user disabled": by_admin(users.disable, lambda case: [case.user]),
    "group lost": by_admin(users.leave, lambda case: [case.user, ["staff"]]),
    "client removed": by_admin(clients.remove, lambda case: [case.app.id]),
    "client denied": by_admin(policy.add, lambda case: [policy.NewRule(case.app.id, "deny")]),
    "refresh reuse": reuse,
    "key withdrawn": withdraw_key,
}
