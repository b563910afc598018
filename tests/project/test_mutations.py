"""`make mutations` is too slow for every change. This shows at once when a change has outdated one."""

import pytest

from tests.mutations import MUTATIONS


@pytest.mark.slow
def test_each_mutation_still_finds_its_check_and_its_test():
    outdated = {}
    for name, mutation in MUTATIONS.items():
        try:
            mutation.apply()
            mutation.test_module()
        except LookupError as error:
            outdated[name] = str(error)

    assert outdated == {}
