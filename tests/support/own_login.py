"""An app with its own login, as authsrv sees it: the posts that its server makes."""

from urllib.parse import parse_qsl, urlsplit

from authsrv.server.manage.people import providers
from tests.support.apps import present
from tests.support.guarded import bearer
from tests.support.world import SCOPES

ACME = {"id": "1", "name": "Acme", "claims": {"role": "owner"}}
GLOBEX = {"id": "2", "name": "Globex"}


def query_of(url):
    return dict(parse_qsl(urlsplit(url).query))


class Shop:
    """The app and its MCP server. By default it signs in ann, whose id is 7, as a member of Acme and Globex."""

    def __init__(self, world, name="shop"):
        self.world = world
        self.name = name
        self.login_url = f"https://{name}.test/mcp-login"
        self.resource = f"https://{name}.test/mcp"

        def add(op):
            providers.put(op, providers.NewProvider(name, app=self.login_url))
            return op.secrets["secret"]

        self.secret = world.manage(add)
        self.resource_secret = world.add_resource(self.resource, SCOPES, ["notes:read"], sign_in=name)

    def post(self, action, secret=None, **members):
        url = f"/providers/{self.name}/{action}"
        return self.world.http.post(url, json=present(members), headers=bearer(secret or self.secret))

    async def begin(self, person, url):
        """Open a page that sends the browser to the app, and return the login's id."""
        page = await person.get(url)
        assert (page.location or "").startswith(f"{self.login_url}?login="), page.text
        return query_of(page.location)["login"]

    def complete(self, login, **changes):
        members = {"login": login, "subject": 7, "username": "ann", "organizations": [ACME, GLOBEX]}
        return self.post("complete", **members | changes)

    async def way_back(self, person, url, **changes):
        """Begin and complete a login, and return its redirect_to."""
        completed = await self.complete(await self.begin(person, url), **changes)
        assert completed.status_code == 200, completed.text
        return completed.json()["redirect_to"]

    async def open(self, person, url, **changes):
        """Go to a page by way of the app's login."""
        page = await person.get(await self.way_back(person, url, **changes))
        return await person.get(page.location) if page.location else page

    def authorization_url(self, client, **changes):
        return client.authorization_url(resource=self.resource, **changes)

    async def code(self, person, client, organization="1", **changes):
        page = await self.open(person, self.authorization_url(client), **changes)
        answer = await person.decide(page, **present({"organization": organization}))
        assert answer.status == 303, answer.text
        return answer.returned["code"]

    async def connect(self, person, client, organization="1", **changes):
        response = await client.redeem(await self.code(person, client, organization, **changes))
        assert response.status_code == 200, response.text
        return response.json()

    async def is_active(self, tokens):
        return (await self.world.introspect(tokens["access_token"], self.resource_secret))["active"]
