"""The calls that wait for an approval. They can only be listed, and never with their arguments."""

from pydantic import Field
from sqlalchemy.orm import Session, contains_eager

from authsrv.server.core.db.models import Approval, Grant, Resource, User
from authsrv.server.manage.base import listing
from authsrv.server.manage.base.kind import Kind
from authsrv.server.manage.base.listing import Listing, Moment, Page, Search, View, read_from
from authsrv.server.tools import approvals


class ApprovalView(View):
    id: str = Field(description="Its page is at /approvals/ID.")
    user: str | None = read_from("grant", "user_name")
    tool: str
    resource: str = read_from("grant", "resource", "url")
    client_id: str = read_from("grant", "client_id")
    approver_groups: list[list[str]] = read_from("terms", "approver_groups")
    passkey: bool
    created_at: Moment
    expires_at: Moment
    subject: str
    organization_id: str = read_from("grant", "organization_id")


def _search(db: Session, search: Search) -> Page[ApprovalView]:
    matching = listing.containing(search, Approval.tool, Approval.id, User.name, Resource.url)
    query = approvals.waiting().join(Grant.resource).outerjoin(Grant.user).where(*matching)
    query = query.options(contains_eager(Approval.grant))
    return listing.page(db, ApprovalView, query, search, Approval.created_at, Approval.id, newest=True)


KIND = Kind("approvals", "Calls that wait for a person's yes.", Listing(ApprovalView, _search, "No call is waiting."))
