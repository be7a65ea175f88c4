"""Bank conflicts in the direct kernels' reads of their patch, counted word by word from a program's constants."""

import itertools

import pytest

from sdc_fast.backends.base import Pass
from sdc_fast.backends.cuda import banks, plans
from tests.backends.cuda.cases import REAL, SMALL, dense, problem_of

LAYERS = REAL | {
    "ResNet-32, first stride": dense(16, 32, 32, stride=2, batch=128),
    "ResNet-32, second stride": dense(32, 64, 16, stride=2, batch=128),
}


def _constants(case, which, variant="direct-wide"):
    return dict(plans.launches(problem_of(case), which, variant, 28)[0].program.constants)


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "EfficientNet 3x3, stride 2"])
def test_the_forward_pass_reads_its_windows_without_conflicts(name):
    """The layer left out has no shared memory to spare for padding."""
    c = _constants(LAYERS[name], Pass.FORWARD)
    strips = list(itertools.product(range(c["TILE_SAMPLES"]), range(c["TILE_ROWS"]), range(c["TILE_STRIPS"])))
    together = 32 // c["PATCH_ALIGNED"]
    for tap, first in itertools.product((0, 1), range(0, len(strips), together)):
        words = set()
        for sample, row, strip in strips[first : first + together]:
            row = row * c["STRIDE_H"] + tap
            start = sample * c["PATCH_SAMPLE_PITCH"] + row * c["PATCH_ROW_PITCH"] + row // 2 * c["PATCH_PAIR_GAP"]
            words |= {start + strip * c["STRIP"] * c["STRIDE_W"] + i for i in range(c["PATCH_ALIGNED"])}
        assert len({word % 32 for word in words}) == len(words)


def test_padding_stays_within_the_spare_memory():
    box, lanes = banks.Box(16, 24, 4, 4), [(0, 0, row, column) for row in range(16) for column in (0, 8)]
    tight, roomy = (banks.layout(box, 1, lanes, spare) for spare in (0, 1000))
    assert tight.channel_pitch <= box.floats(1) < roomy.channel_pitch
    assert banks.conflicts(tight, 4, lanes) > banks.conflicts(roomy, 4, lanes) == 0


@pytest.mark.parametrize("which", Pass)
def test_the_small_cases_run_every_pass_with_gaps(which):
    problems = ((case, plans.variants(problem_of(case), which, 28)) for case in SMALL.values())
    assert any(_constants(case, which, v).get("PATCH_PAIR_GAP") for case, variants in problems for v in variants)
