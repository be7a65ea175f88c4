"""Seeded random problems: shapes, layouts, dtypes and radii together."""

import random

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests import extremes, harness


@pytest.mark.parametrize("three_dimensional", [False, True], ids=["radius per filter", "3-D radius"])
def test_random_problems_match_the_reference(backend, device, require, three_dimensional):
    small = harness.simulated(backend)
    require(harness.Case(per="sample" if three_dimensional else "filter"))

    @settings(
        max_examples=(5 if small else 50) * (1 if three_dimensional else 2),
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate] if small else [Phase.generate, Phase.shrink],
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(
        rng=st.randoms(use_true_random=True),
        per=st.sampled_from(["sample", "connection", "both"] if three_dimensional else ["filter"]),
    )
    def holds(rng, per):
        case = harness.random_case(rng, small, per=per)
        harness.check(backend, harness.acceptable(backend, case, device), device=device)

    holds()


@pytest.mark.parametrize("seed", range(8))
def test_layers_of_real_sizes_match_the_reference(seed):
    rng = random.Random(seed)
    for rank in (1, 2, 2, 2, 3):
        case = harness.large_case(rng, extremes.random_case(rng, rank), 5e7)
        harness.check_variants("cpu", harness.acceptable("cpu", case, "cpu"))


@pytest.mark.parametrize("seed", range(8))
def test_sparse_and_wide_ranging_data_come_out_as_from_a_direct_sum(seed):
    rng = random.Random(seed)
    for _ in range(15):
        case, data = extremes.random_case(rng), extremes.random_data(rng)
        for variant in extremes.variants(case):
            extremes.check("cpu", case, *data, variant)
