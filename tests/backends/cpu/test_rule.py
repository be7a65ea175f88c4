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
    ],
    ids=repr,
)
def test_an_algorithm_is_avoided_where_it_would_move_far_more_than_it_computes(case, slow):
    offered = cpu.variants(problem_of(case), Pass.FORWARD)
    assert slow in offered[1:]


@on_x86
@pytest.mark.parametrize(
    ("case", "algorithm"),
    [
        (Case(batch=8, channels=3, filters=2, kernel=2, size=400, layout="channels_last"), "direct-planar"),
        (Case(batch=2, channels=64, filters=64, size=128, dilation=4, padding=4), "winograd"),
        (Case(rank=1, batch=185, channels=1400, filters=1400, groups=1400, size=8, kernel=59, padding=29), "depthwise"),
        (Case(rank=1, batch=32, channels=256, filters=256, groups=256, size=250, kernel=31, padding=15), "planar"),
        (Case(rank=3, batch=4, channels=216, filters=216, groups=216, size=14, layout="channels_last"), "depthwise-3d"),
        (Case(rank=3, channels=48, filters=48, groups=48, size=32, kernel=7, padding=3), "depthwise-3d"),
    ],
    ids=repr,
)
def test_special_layers_train_on_the_algorithm_made_for_them(case, algorithm):
    assert cpu.variants(problem_of(case), Pass.WEIGHT_GRADIENT)[0] == algorithm
    assert cpu.pays(problem_of(case), STEP)


@on_x86
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    ("channels", "size", "kernel"),
    [(96, 56, 7), (192, 28, 7), (384, 14, 7), (768, 7, 7), (240, 28, 5), (480, 14, 5), (672, 14, 5), (1152, 7, 5)],
)
def test_the_kernels_evaluate_convnexts_7x7_and_efficientnets_5x5_layers(channels, size, kernel, layout):
    case = Case(16, channels, channels, size, kernel=kernel, padding=kernel // 2, groups=channels, layout=layout)
    assert cpu.pays(problem_of(case)._replace(whole=True), FORWARD_ONLY)


@on_x86
def test_the_kernels_train_resnets_first_layer():
    assert cpu.pays(problem_of(Case(16, 3, 64, 224, kernel=7, padding=3, stride=2)), STEP)


@on_x86
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_a_strided_layer_trains_on_the_kernels_which_skip_its_dead_taps(layout):
    assert cpu.pays(problem_of(LAYER.but(channels=256, filters=256, stride=2, layout=layout)), STEP)


def test_no_fitted_lead_gives_the_kernels_a_layer_that_they_are_estimated_to_lose():
    with (
        mock.patch.object(rule, "compare", lambda problem, needs: (1.1e6, 1e6)),
        mock.patch.object(rule, "traits", lambda problem, needs: ["lucky"]),
        mock.patch.dict(rule.table()["leads"], lucky=0.5),
    ):
        assert not cpu.pays(problem_of(LAYER), STEP)


@pytest.mark.parametrize("widens", [False, True])
def test_the_kernels_need_no_lead_where_masked_would_widen_the_operands(widens):
    with (
        mock.patch.object(aten, "uses_onednn", lambda dtype: not widens),
        mock.patch.object(rule, "compare", lambda problem, needs: (1e6, 1.2e6)),
        mock.patch.object(rule, "traits", lambda problem, needs: ["doubtful"]),
        mock.patch.dict(rule.table()["leads"], doubtful=1.5),
    ):
        assert cpu.pays(problem_of(LAYER.but(dtype=torch.bfloat16)), STEP) == widens


def test_onednn_keeps_a_matrix_product_unless_each_sample_has_its_own_radii():
    case = Case(rank=3, channels=8, filters=319, size=15, kernel=1, padding=0, layout="channels_last")
    assert not cpu.pays(problem_of(case), FORWARD_ONLY)
    assert cpu.pays(problem_of(case.but(per="sample")), FORWARD_ONLY)


def test_matrix_units_keep_dense_16_bit_layers_but_not_depthwise_ones():
    dense = LAYER.but(dtype=torch.bfloat16)
    with (
        mock.patch.object(aten, "uses_onednn", lambda dtype: True),
        mock.patch.object(torch.cpu, "get_capabilities", lambda: {"amx_tile": True}),
    ):
        assert not cpu.pays(problem_of(dense), STEP)
        assert cpu.pays(problem_of(dense.but(groups=128, kernel=7, padding=3)), STEP)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_all_work_of_every_algorithm_and_every_kind_of_masked_layer_has_a_price(rank):
    rng = random.Random(0)
    for _ in range(60):
        problem = problem_of(harness.acceptable("cpu", harness.random_case(rng, rank=rank), "cpu"))
        assert min(rule.compare(problem, STEP)) > 0
        for name, work in rule.our_counts(problem).items():
            assert work.keys() <= rule.table()["prices"][name].keys(), name
