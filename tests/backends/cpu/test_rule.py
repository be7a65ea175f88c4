import random
from unittest import mock

import pytest
import torch

from sdc_fast.backends import aten, cpu
from sdc_fast.backends.base import Pass
from sdc_fast.backends.cpu import launch, rule
from tests import harness
from tests.harness import Case, problem_of

STEP, FORWARD_ONLY = (True, True, True), (False, False, False)
LAYER = Case(batch=32, channels=128, filters=128, size=28)
on_x86 = pytest.mark.skipif(launch.instruction_set() == "portable", reason="with four lanes, other algorithms lead")


@on_x86
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    ("case", "algorithm"),
    [
        (LAYER, "winograd"),
        (LAYER.but(batch=128, channels=32, filters=32, size=16), "winograd"),
        (LAYER.but(channels=512, filters=512, size=7), "winograd"),
        (LAYER.but(per="sample"), "winograd"),
        (LAYER.but(kernel=5, padding=2), "winograd"),
        (LAYER.but(kernel=7, padding=3), "winograd"),
        (LAYER.but(stride=2), "direct"),
        (LAYER.but(channels=512, filters=512, batch=1, size=1), "direct"),
        (LAYER.but(groups=128, batch=4), "depthwise"),  # With AVX2, memory brings oneDNN level on larger batches.
        (LAYER.but(groups=128, kernel=31, padding=15), "fft"),
    ],
    ids=repr,
)
def test_usual_layers_get_their_algorithm(case, algorithm, layout):
    problem = problem_of(case.but(layout=layout))
    assert [cpu.variants(problem, which)[0] for which in Pass] == [algorithm] * 3
    assert algorithm == "direct" or (cpu.pays(problem, STEP) and cpu.pays(problem, FORWARD_ONLY))


@on_x86
@pytest.mark.parametrize(
    ("case", "slow"),
    [
        (Case(batch=128, channels=512, filters=512, size=1, per="sample"), "direct-by-sample"),
        (Case(batch=128, channels=512, filters=512, size=2, per="sample"), "direct-by-sample"),
        (Case(batch=1, channels=32, filters=32, size=512, dilation=128, padding=128), "winograd"),
    ],
    ids=repr,
)
def test_an_algorithm_is_avoided_where_it_would_move_far_more_than_it_computes(case, slow):
    offered = cpu.variants(problem_of(case), Pass.FORWARD)
    assert slow in offered[1:]


def test_onednn_keeps_large_channels_last_maps_with_too_few_channels_to_fill_a_vector():
    case = Case(batch=8, channels=3, filters=2, kernel=2, size=400, layout="channels_last")
    assert not cpu.pays(problem_of(case), STEP)


def test_matrix_units_keep_dense_16_bit_layers_but_not_depthwise_ones():
    dense = LAYER.but(dtype=torch.bfloat16)
    with (
        mock.patch.object(aten, "uses_onednn", lambda dtype: True),
        mock.patch.object(torch.cpu, "get_capabilities", lambda: {"amx_tile": True}),
    ):
        assert not cpu.pays(problem_of(dense), STEP)
        assert cpu.pays(problem_of(dense.but(groups=128, kernel=7, padding=3)), STEP)


def test_every_algorithm_and_every_kind_of_masked_layer_has_prices():
    rng = random.Random(0)
    for _ in range(60):
        problem = problem_of(harness.acceptable("cpu", harness.random_case(rng), "cpu"))
        assert min(rule.compare(problem, STEP)) > 0
