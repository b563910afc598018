"""An admin at the console."""

import codecs
import csv
import html
import io
import re
from urllib.parse import urlencode


async def open_form(person, path, **query):
    return await person.open(f"/admin/do/{path}?{urlencode(query)}")


async def do(person, path, confirm=True, at=None, **fields):
    """Open an action's form for the thing that `at` names, send it with these fields, and return the last page."""
    page = await person.submit(await open_form(person, path, **at or {}), path, **fields)
    if confirm and "Confirm" in page.text:
        page = await person.submit(page, path, step="confirm")
    return await person.get(page.location) if page.location else page


def shown_once(page):
    return html.unescape(re.search(r'class="copy secret">(.*?)<', page.response.text)[1])


async def post(api, path, **fields):
    """Call an action of the admin API that must succeed, and return its outcome."""
    response = await api.post(f"/{path}", json=fields)
    assert response.status_code == 200, response.text
    return response.json()


def read_csv(response):
    assert response.status_code == 200, response.text
    assert response.content.startswith(codecs.BOM_UTF8)
    return list(csv.DictReader(io.StringIO(response.content.decode("utf-8-sig"), newline="")))
