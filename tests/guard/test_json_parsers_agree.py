"""A small body is read by a quicker parser. Nobody may be able to tell which of the two has read it."""

import random

from authsrv.protocol import jsontext
from authsrv.protocol.errors import InputError

KEYS = ['"a"', '"\\u0061"', '"b"', '":"', '"\\u003a"', '"\\u003A"', '""', '"\\ud800"', '"é"']
SCALARS = [*KEYS, "0", "-0", "1.0", "1E400", "-1e-7", "01", "9" * 30, "9" * 150, "NaN", "null", "true", '"\t"', "[1,]"]


def json_text(chance, depth=0):
    kind = chance.choice(["object", "object", "list", "scalar"]) if depth < 3 else "scalar"
    values = [json_text(chance, depth + 1) for _ in range(chance.randrange(4))] if kind != "scalar" else []
    if kind == "object":
        return "{" + ", ".join(f"{chance.choice(KEYS)}:{value}" for value in values) + "}"
    return f"[{','.join(values)}]" if kind == "list" else chance.choice(SCALARS)


def outcome(raw):
    try:
        return jsontext.encode_message(jsontext.loads(raw, exact=True))
    except InputError as error:
        return str(error)


def test_both_parsers_give_the_same_value_or_the_same_error(monkeypatch):
    chance = random.Random(1)
    bodies = [json_text(chance).encode() for _ in range(20_000)]
    assert sum(jsontext._load_quickly(body) is not None for body in bodies) > 2000
    quickly = list(map(outcome, bodies))
    assert sum("appears twice" in str(found) for found in quickly) > 500

    monkeypatch.setattr(jsontext, "_MAX_QUICK", 0)

    assert list(map(outcome, bodies)) == quickly
