"""The lists that the console and the API export as CSV. Each is sent as it is read, so it takes little memory."""

from collections.abc import AsyncIterator

from sqlalchemy.orm import Session
from starlette.responses import Response, StreamingResponse

from authsrv.server.core.instance import Instance
from authsrv.server.manage.base import spreadsheets
from authsrv.server.manage.base.listing import MAX_PAGE, Search
from authsrv.server.manage.catalog import LISTINGS
from authsrv.server.web.pages import render

NAMES = ("access", "audit", "calls")


async def as_csv(instance: Instance, name: str, search: Search, role: str) -> Response:
    """All that the search finds, on every page."""
    listing = LISTINGS[name]
    search = search.model_copy(update={"limit": MAX_PAGE, "cursor": ""})
    read = listing.reader()

    def read_rows(db: Session) -> tuple[str, str | None]:
        page = read(db, search)
        if role != "admin":
            for item in page.items:
                item.hide_from_viewer()
        return spreadsheets.rows(page.items), page.next_cursor

    async def all_rows(rows: str, cursor: str | None) -> AsyncIterator[str]:
        yield spreadsheets.MARK + spreadsheets.heading(listing.view) + rows
        while cursor:
            search.cursor = cursor
            rows, cursor = await instance.database.read(read_rows)
            yield rows

    # The first page is read before the response begins, so that a mistake in the search gets a proper error.
    first_page = await instance.database.read(read_rows)
    headers = render.HEADERS | {"content-disposition": f'attachment; filename="{name}.csv"'}
    return StreamingResponse(all_rows(*first_page), headers=headers, media_type="text/csv")
