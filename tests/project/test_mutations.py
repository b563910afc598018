from tests.mutations import MUTATIONS, ROOT


def test_every_listed_check_and_its_test_still_exist():
    tests = "".join(file.read_text() for file in (ROOT / "tests").rglob("test_*.py"))

    stale = [
        name
        for name, (path, check, _, test) in MUTATIONS.items()
        if check not in (ROOT / "authsrv" / path).read_text() or f"def test_{test}" not in tests
    ]

    assert stale == []
