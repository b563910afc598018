from tests.mutations import MUTATIONS, ROOT


def test_every_listed_check_still_exists_and_its_test_is_in_one_module():
    modules = [file.read_text() for file in (ROOT / "tests").rglob("test_*.py")]

    for name, (path, check, _, test) in MUTATIONS.items():
        assert check in (ROOT / "authsrv" / path).read_text(), name
        assert sum(f"def test_{test}" in module for module in modules) == 1, name
