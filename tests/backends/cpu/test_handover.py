"""The variant that masks the weight and leaves the convolution to torch."""

import random
from unittest import mock

import pytest
import torch

import sdc_fast
from sdc_fast._core import memo
from sdc_fast.backends import cpu
from tests import harness
from tests.backends.cpu.cases import DENSE


@pytest.mark.parametrize("seed", range(3))
def test_it_is_right_wherever_it_is_offered(seed):
    rng = random.Random(seed)
    cases = [harness.acceptable("cpu", harness.random_case(rng), "cpu") for _ in range(30)]
    offered = [
        case
        for case in [DENSE.but(channels=200, filters=100, size=3), *cases]
        if cpu.fallback(harness.problem_of(case))
    ]
    assert len(offered) > 10
    with mock.patch.object(cpu, "variants", lambda problem, which: ("onednn",)):
        for case in offered:
            harness.check("cpu", case, "onednn")


@pytest.mark.parametrize("changes", [{"whole": True}, {"per": "sample"}, {"dtype": torch.float16}], ids=str)
def test_masked_keeps_the_layers_that_need_no_mask_or_more_than_one(changes):
    assert cpu.fallback(harness.problem_of(DENSE)._replace(**changes)) is None


@pytest.fixture
def kernels_lose():
    memo.forget()
    with mock.patch.object(cpu, "pays", lambda problem, needs: False):
        yield
    memo.forget()


def test_auto_takes_it_where_the_kernels_do_not_pay_and_a_named_backend_never(kernels_lose):
    x, w, radius, *_ = harness.operands(DENSE)
    assert "torch's convolution on a weight masked in C++" in str(sdc_fast.explain(x, w, radius))
    assert "onednn" not in str(sdc_fast.explain(x, w, radius, backend="cpu"))
    harness.check("auto", DENSE.but(layout="channels_last"))
    x, w = x[:, :, 0].requires_grad_(), torch.randn(37, 19, 3, requires_grad=True)
    found, wanted = (convolve(x, w, radius) for convolve in (sdc_fast.conv1d, sdc_fast.reference.conv1d))
    torch.testing.assert_close(
        *((y, *torch.autograd.grad(y.square().sum(), (x, w))) for y in (found, wanted)), rtol=1e-4, atol=1e-2
    )


def test_a_compiler_gets_the_mask_to_fuse_instead(kernels_lose):
    graphs = []
    layer = sdc_fast.SDConv2d(4, 6, 3)
    torch.compile(layer, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)(
        torch.ones(2, 4, 5, 5)
    )
    assert "convolution" in graphs[0] or "conv2d" in graphs[0]
    assert "sdc_fast.conv" not in graphs[0]
