"""For an app that has its own login: telling authsrv who has signed in, and ending their grants."""

import asyncio
from collections.abc import Iterable, Mapping
from types import EllipsisType
from typing import Any, NotRequired, TypedDict, Unpack
from urllib.parse import quote
from uuid import UUID

import httpx

from authsrv.guard import config
from authsrv.guard.issuer.client import UnreachableError, error_description
from authsrv.protocol import certificates, jsontext, urls
from authsrv.protocol.errors import InputError

TIMEOUT = 10.0

Id = str | int | UUID
"""It is sent as a string."""


class OrganizationDetails(TypedDict):
    id: Id
    name: str
    claims: NotRequired[Mapping[str, Any]]


class Details(TypedDict, total=False):
    username: str | None
    email: str | None
    claims: Mapping[str, Any]
    organizations: Iterable[OrganizationDetails]


class OwnLogin:
    """Each method has a twin for async code, whose name starts with `a`. docs/own-login.md shows them in use.

    They raise InputError if authsrv refuses what is sent, and UnreachableError if it gives no answer.
    """

    def __init__(
        self, *, issuer: str, provider: str, secret: str, connect_to: str | None = None, ca_file: str | None = None
    ) -> None:
        issuer = urls.parse_issuer(config.url("issuer", issuer))
        base = config.connect_to(connect_to or issuer)
        if not isinstance(secret, str) or not secret.strip().startswith("authsrv_app_"):
            raise InputError(
                "secret must start with authsrv_app_: it is the one that `authsrv provider add --app` printed"
            )
        self._url = f"{base}/providers/{quote(provider.strip().lower(), safe='')}"
        self._headers = {"authorization": f"Bearer {secret.strip()}"}
        self._tls = config.ca_file(ca_file) if ca_file else httpx.create_ssl_context()

    def complete(self, login: str | None, *, subject: Id, **details: Unpack[Details]) -> str:
        """Say who has signed in, and return the URL to redirect the browser to. `login` is the view's query parameter.

        If that login has expired or has been used, the URL is that of a page which says so.
        """
        organizations = [_as_member(organization) for organization in details.get("organizations") or ()]
        return self._finish({**details, "login": login, "subject": _as_string(subject), "organizations": organizations})

    def decline(self, login: str | None, reason: str) -> str:
        """Turn the user away. Returns the URL of the page that shows them `reason`."""
        return self._finish({"login": login, "decline": reason})

    def revoke(self, *, subject: Id | EllipsisType = ..., organization: Id | EllipsisType = ...) -> int:
        """End the grants of a user, of an organization, or of a user in one organization. Returns how many ended."""
        given = {"subject": subject, "organization": organization}
        which = {name: _as_string(value) for name, value in given.items() if value is not ...}
        return int(self._request("POST", "/revoke", json=which)["grants_ended"])

    def connected_apps(self, subject: Id) -> list[dict[str, Any]]:
        """The user's grants, newest first."""
        return list(self._request("GET", "/grants", params={"subject": _as_string(subject)})["grants"])

    def disconnect(self, subject: Id, grant_id: str) -> bool:
        """End one of the grants that `connected_apps` listed. Returns False if the user has no such grant."""
        which = {"subject": _as_string(subject), "grant": _as_string(grant_id)}
        return bool(self._request("POST", "/revoke", json=which)["grants_ended"])

    async def acomplete(self, login: str | None, *, subject: Id, **details: Unpack[Details]) -> str:
        return await asyncio.to_thread(self.complete, login, subject=subject, **details)

    async def adecline(self, login: str | None, reason: str) -> str:
        return await asyncio.to_thread(self.decline, login, reason)

    async def arevoke(self, *, subject: Id | EllipsisType = ..., organization: Id | EllipsisType = ...) -> int:
        return await asyncio.to_thread(self.revoke, subject=subject, organization=organization)

    async def aconnected_apps(self, subject: Id) -> list[dict[str, Any]]:
        return await asyncio.to_thread(self.connected_apps, subject)

    async def adisconnect(self, subject: Id, grant_id: str) -> bool:
        return await asyncio.to_thread(self.disconnect, subject, grant_id)

    def _finish(self, members: dict[str, Any]) -> str:
        members["login"] = str(members["login"] or "")[:200]  # It is whatever a browser sent.
        return str(self._request("POST", "/complete", json=members)["redirect_to"])

    def _request(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        url = self._url + path
        try:
            response = httpx.request(
                method, url, headers=self._headers, verify=self._tls, timeout=TIMEOUT, trust_env=False, **options
            )
        except TypeError as error:
            raise InputError(f"names must be strings, and claims must be JSON: {error}") from None
        except httpx.HTTPError as error:
            cause = certificates.remedy(error, "ca_file") or str(error) or type(error).__name__
            raise UnreachableError(f"{url}: {cause}") from None
        try:
            body = jsontext.load_object(response.content)
        except InputError:
            body = {}
        if (response.status_code == 200 and body) or "redirect_to" in body:
            return body
        if response.status_code in (400, 401, 413) and "error_description" in body:
            raise InputError(f"authsrv refused this: {error_description(body)}")
        raise UnreachableError(f"{url}: it answered {response.status_code}: {response.content[:200]!r}")


def _as_string(id_: object) -> str:
    """None is refused. Sent as "None", it would make one user of all visitors; left out, it would revoke too much."""
    if id_ is None:
        raise InputError("an id is None; is the user signed in, and has the row been saved?")
    if not isinstance(id_, Id):  # A row would be sent as its description, and a revocation would then match nothing.
        raise InputError(f"an id is a string, a number or a UUID; for a {type(id_).__name__}, pass its id, as in .pk")
    return str(id_)


def _as_member(organization: OrganizationDetails) -> dict[str, object]:
    if not isinstance(organization, Mapping) or "id" not in organization:
        raise InputError('each organization is a dict with "id" and "name"; in Django, use .values("id", "name")')
    return {**organization, "id": _as_string(organization["id"])}
