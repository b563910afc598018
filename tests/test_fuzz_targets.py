"""CI does not fuzz, so this keeps the fuzzer's targets in step with the code that they call."""

import pytest

from tests.fuzz_targets import SEEDS, seeds_of


@pytest.mark.parametrize("target", SEEDS)
def test_what_a_target_asserts_holds_for_its_seeds(target):
    for seed in seeds_of(target):
        target(seed)
