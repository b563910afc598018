"""Errors in what people type and save name their cause."""

import codecs

import pytest

from authsrv.protocol import text
from authsrv.protocol.errors import InputError


@pytest.mark.parametrize(
    ("raw", "error"),
    [
        (b"a\nb\n\xff", "line 3 is not UTF-8"),
        (codecs.BOM_UTF8 + b"a\nb\n\xff", "line 3 is not UTF-8"),
        ("a\nb\n".encode("utf-16"), "line 1 is not UTF-8; save the file as UTF-8"),
    ],
)
def test_a_badly_encoded_file_is_refused_with_its_line(raw, error):
    with pytest.raises(InputError, match=error):
        text.decode_file(raw)


def test_an_expiry_that_is_too_far_off_says_so():
    with pytest.raises(InputError, match="longer than 100 years"):
        text.parse_expiry("99999d", 0)
