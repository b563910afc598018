"""The manual points only at what exists."""

import re

from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "SECURITY.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_page_and_a_heading():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")

    assert broken == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text().partition("## Manual")[2]))

    assert listed == {page.name for page in (ROOT / "docs").glob("*.md")}


def test_the_files_that_decide_who_gets_in_exist_and_are_as_long_as_the_manual_says():
    section = (ROOT / "docs/architecture.md").read_text().partition("## What decides")[2].partition("## Glossary")[0]
    first, second = (
        re.findall(r"`((?:server|guard|protocol|proxy)/.*?)`", part) for part in section.split("Those files")
    )

    lines = sum(len((ROOT / "authsrv" / path).read_text().splitlines()) for path in first)

    assert abs(lines - int(re.search(r"About ([\d,]+) lines", section)[1].replace(",", ""))) < 500
    assert [path for path in second if not (ROOT / "authsrv" / path).exists()] == []
