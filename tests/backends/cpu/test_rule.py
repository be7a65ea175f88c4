import pytest

from sdc_fast.backends import cpu
from sdc_fast.backends.base import Pass
from tests.harness import Case, problem_of

LAYER = Case(batch=32, channels=128, filters=128, size=28)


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
        (LAYER.but(groups=128), "depthwise"),
        (LAYER.but(groups=128, kernel=31, padding=15), "fft"),
    ],
    ids=repr,
)
def test_usual_layers_get_their_algorithm(case, algorithm, layout):
    problem = problem_of(case.but(layout=layout))
    assert [cpu.variants(problem, which)[0] for which in Pass] == [algorithm] * 3
    assert all(cpu.pays(problem, which) for which in Pass)


def test_onednn_keeps_large_channels_last_maps_with_too_few_channels_to_fill_a_vector():
    case = Case(batch=8, channels=2, filters=2, groups=2, size=400, layout="channels_last")
    assert not cpu.pays(problem_of(case), Pass.FORWARD)
