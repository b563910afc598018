"""An identity provider's directory, as a SCIM client."""

from tests.support.console import post

USER = "urn:ietf:params:scim:schemas:core:2.0:User"
GROUP = "urn:ietf:params:scim:schemas:core:2.0:Group"
ENTERPRISE = "urn:ietf:params:scim:schemas:extension:enterprise:2.0:User"
PATCH = "urn:ietf:params:scim:api:messages:2.0:PatchOp"


def user(name="bob", external_id="b1", **changes):
    address = f"{name}@corp.test"
    emails = [{"value": address, "type": "work", "primary": True}]
    return {"schemas": [USER], "userName": address, "externalId": external_id, "emails": emails} | changes


def group(name, *member_ids, **changes):
    return {"schemas": [GROUP], "displayName": name, "members": members(*member_ids)} | changes


def members(*ids):
    return [{"value": user_id} for user_id in ids]


def error_of(response):
    """Return the status and `scimType` of a SCIM error."""
    body = response.json()
    assert body["schemas"] == ["urn:ietf:params:scim:api:messages:2.0:Error"]
    assert body["status"] == str(response.status_code)
    return response.status_code, body.get("scimType")


class Directory:
    def __init__(self, http, issuer, token):
        http.base_url = f"{issuer}/scim/v2"
        http.headers["authorization"] = f"Bearer {token}"
        http.headers["content-type"] = "application/scim+json; charset=utf-8"
        self.http = http
        self.token = token

    @classmethod
    async def of(cls, world, provider_name):
        made = await post(world.api(), "providers/scim-token", name=provider_name)
        return cls(world.connection(), world.issuer, made["secrets"]["token"])

    async def create(self, kind, resource):
        """Create a resource that must be accepted, and return its id."""
        response = await self.http.post(kind, json=resource)
        assert response.status_code == 201, response.text
        return response.json()["id"]

    def add_user(self, *arguments, **changes):
        return self.create("/Users", user(*arguments, **changes))

    def add_group(self, *arguments, **changes):
        return self.create("/Groups", group(*arguments, **changes))

    async def read(self, path, **query):
        response = await self.http.get(path, params=query)
        assert response.status_code == 200, response.text
        return response.json()

    async def find(self, kind, scim_filter, **query):
        return [found["id"] for found in (await self.read(kind, filter=scim_filter, **query))["Resources"]]

    async def member_ids(self, group_id):
        return {member["value"] for member in (await self.read(f"/Groups/{group_id}")).get("members", [])}

    def try_patch(self, path, *operations):
        return self.http.patch(path, json={"schemas": [PATCH], "Operations": operations})

    async def patch(self, path, *operations):
        response = await self.try_patch(path, *operations)
        assert response.status_code in (200, 204), response.text
        return response

    def set_active(self, user_id, active):
        return self.patch(f"/Users/{user_id}", {"op": "replace", "path": "active", "value": active})

    def change_members(self, group_id, op, *user_ids):
        return self.patch(f"/Groups/{group_id}", {"op": op, "path": "members", "value": members(*user_ids)})
