"""The portal's grants, for tests that have no proxy."""

import httpx

from authsrv.server.manage.servers import portal, resources
from authsrv.server.oauth.token import member_tokens
from tests.support.apps import claims_of


def open_portal(world, *member_urls):
    """Return its URL."""
    for url in member_urls:
        world.manage(resources.change, url, portal=True)
    with world.instance.database.transaction() as db:
        portal.bring_up_to_date(db, world.issuer)
    return f"{world.issuer}/all/mcp"


def with_member_token(world, response, member_url):
    """Put the token that the portal would get for this member into a response of the token endpoint."""
    if response.status_code != 200:
        return response
    with world.instance.database.transaction() as db:
        issued = member_tokens.issue(db, world.instance, claims_of(response.json()["access_token"])["gid"], None)
    for token in (member.token for member in issued.tokens if member.token):
        if claims_of(token)["aud"] == member_url:
            return httpx.Response(
                200, json=response.json() | {"access_token": token, "scope": claims_of(token).get("scope", "")}
            )
    return httpx.Response(400, json={"error": "invalid_grant"})
