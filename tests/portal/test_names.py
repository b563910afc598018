import re

from hypothesis import given
from hypothesis import strategies as st

from authsrv.proxy.portal import names

short_names = st.from_regex(r"[a-z0-9][a-z0-9-]{0,19}", fullmatch=True)
beginnings = st.sampled_from(["", "urn:", "file:///", "ui://", "https://", "HTTP://a/#server=b", "a://b_/"])


@given(short_names, beginnings, st.text())
def test_a_uri_is_reversible_and_keeps_its_scheme(member, beginning, rest):
    own = beginning + rest

    marked = names.uri_for_client(member, own)

    assert names.split_uri(marked) == (member, own)
    if scheme := re.match(r"[A-Za-z][A-Za-z0-9+.-]*:", own):
        assert marked.startswith(scheme[0])


@given(short_names, st.text(max_size=128), st.text(max_size=128))
def test_a_name_is_short_and_belongs_to_one_tool(member, own, other):
    name = names.name_for_client(member, own)

    assert len(name) <= 48
    assert names.split(name)[0] == member
    for rival in (other, own + other, names.split(name)[1]):
        assert (names.name_for_client(member, rival) == name) == (rival == own)


def test_a_file_uri_has_no_two_slashes_at_the_start_of_its_path():
    """Python's mcp 1.x would make them one."""
    assert names.uri_for_client("wiki", "file:///docs/a.txt") == "file://wiki_/file:///docs/a.txt"
