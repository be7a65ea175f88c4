"""1-D and 3-D convolutions: against the definition, and against PyTorch's own arguments and errors."""

import itertools
import math
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck

import sdc_fast
from sdc_fast import backends
from sdc_fast._core import memo
from sdc_fast._core.problem import describe
from sdc_fast._dispatch import select
from sdc_fast.backends.ranks import AnyRank
from tests import harness
from tests.harness import Case

OURS = {1: sdc_fast.conv1d, 2: sdc_fast.conv2d, 3: sdc_fast.conv3d}
REFERENCES = {1: sdc_fast.reference.conv1d, 3: sdc_fast.reference.conv3d}
TORCHS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


def rings_by_definition(kernel):
    taps = itertools.product(*map(range, kernel))
    return torch.tensor([max(abs(2 * i - (k - 1)) // 2 for i, k in zip(tap, kernel, strict=True)) for tap in taps])


def by_definition(x, w, radius, bias, ring_scale, **options):
    """torch's convolution, one sample at a time, with nothing of the package."""
    rank, rings = w.dim() - 2, rings_by_definition(w.shape[2:])
    radius = (radius[None, :, None] if radius.dim() == 1 else radius).expand(len(x), *w.shape[:2])
    kernels = torch.where(rings <= radius[..., None], w.flatten(2), 0) * ring_scale[rings]
    samples = zip(x.contiguous(), kernels.view(len(x), *w.shape), strict=True)
    return torch.stack([TORCHS[rank](sample, kernel, bias, **options) for sample, kernel in samples])


def results(convolve, x, w, radius, bias, scale, **options):
    leaves = [t.detach().requires_grad_() for t in (x, w, bias)]
    y = convolve(leaves[0], leaves[1], radius, leaves[2], ring_scale=scale, **options)
    dy = torch.arange(y.numel()).cos().view(y.shape).bfloat16().to(y)
    return y, *torch.autograd.grad(y, leaves, dy)


def check(convolve, device, size, kernel, per="filter", dtype=torch.float32, last=False, batch=2, groups=1, **options):
    generator = torch.Generator().manual_seed(0)
    channels, filters, outer = 4, 4 if groups == 4 else 6, (max(kernel) - 1) // 2
    shape = Case(batch=batch, channels=channels, filters=filters, groups=groups, per=per).radius_shape
    radius = (outer - torch.randperm(math.prod(shape), generator=generator) % (outer + 2)).view(shape)
    x, w, bias = (
        torch.randn(each, generator=generator).to(dtype)
        for each in ((batch, channels, *size), (filters, channels // groups, *kernel), filters)
    )
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x
    widest = radius[:, None] if per == "filter" else radius.amax(0)
    dead = (rings_by_definition(kernel) > widest[..., None]).expand(*w.shape[:2], -1).reshape(w.shape)
    w, scale = w.masked_fill(dead, math.nan), 0.5 + torch.rand(outer + 1, generator=generator)
    options["groups"] = groups
    wanted = results(by_definition, x.double(), w.double(), radius, bias.double(), scale.double(), **options)
    actual = results(convolve, *(t.to(device) for t in (x, w, radius, bias, scale)), **options)
    harness.assert_results(Case(dtype=dtype), actual, wanted)
    assert not actual[2].cpu()[dead].any()
    if len(size) == 1 or dtype == torch.float32:
        layout = torch.channels_last_3d if last and len(size) == 3 else torch.contiguous_format
        assert actual[0].is_contiguous(memory_format=layout)


def on(backend, rank):
    return lambda *operands, **options: OURS[rank](*operands, **options, backend=backend)


GEOMETRIES = [
    {"size": (9,), "kernel": (5,), "padding": 2, "last": True},
    {"size": (11,), "kernel": (4,), "stride": 2, "dilation": 2, "padding": 1, "groups": 4},
    {"size": (3, 4, 5), "kernel": (3, 3, 3), "padding": 1},
    {"size": (6, 3, 4), "kernel": (5, 1, 3), "stride": (2, 1, 1), "padding": (2, 0, 1), "groups": 4, "last": True},
]


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
def test_every_backend_follows_the_definition(backend, device, geometry):
    check(on(backend, len(geometry["size"])), device, **geometry)


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
@pytest.mark.parametrize("per", ["filter", "sample", "connection", "both"])
def test_the_references_follow_the_definition(geometry, per):
    check(REFERENCES[len(geometry["size"])], "cpu", **geometry, per=per, dtype=torch.float64)


@pytest.mark.parametrize("geometry", GEOMETRIES[::2], ids=["1-D", "3-D"])
@pytest.mark.parametrize(("per", "dtype"), [("sample", torch.float32), ("connection", torch.bfloat16)])
def test_radii_by_sample_and_by_connection(backend, device, require, geometry, per, dtype):
    require(Case(per=per, dtype=dtype))
    check(on(backend, len(geometry["size"])), device, **geometry, per=per, dtype=dtype)


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize("backend", ["cpu", "masked"])
@pytest.mark.parametrize("rank", [1, 3])
def test_random_geometry(backend, device, rank):
    check_random_geometry(backend, device, rank)


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize("rank", [1, 3])
def test_random_geometry_on_2d_kernels_as_a_gpu_runs_it(rank):
    load = backends.load
    memo.forget()
    with mock.patch.object(backends, "load", lambda name: AnyRank(load(name)) if name == "cpu" else load(name)):
        check_random_geometry("cpu", "cpu", rank)
    memo.forget()


def check_random_geometry(backend, device, rank):
    rng = random.Random(rank)
    for _ in range(40):
        kernel, stride, padding, dilation = (
            tuple(rng.choice(choices) for _ in range(rank))
            for choices in ((1, 2, 3, 3, 4, 5), (1, 1, 2, 3), (0, 1, 2, 5), (1, 1, 2))
        )
        if rng.random() < 0.15:
            stride, padding = 1, "same"
        least = (d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True))
        margins = (0,) * rank if padding == "same" else padding
        size = tuple(max(2, n - 2 * p) + rng.randint(0, 4) for n, p in zip(least, margins, strict=True))
        choices = {
            "per": ("filter", "filter", "sample", "connection"),
            "dtype": (torch.float32, torch.float32, torch.bfloat16, torch.float16),
            "last": (False, True),
            "batch": (1, 2, 3),
            "groups": (1, 2, 4),
        }
        others = {name: rng.choice(values) for name, values in choices.items()}
        check(on(backend, rank), device, size, kernel, stride=stride, padding=padding, dilation=dilation, **others)


@pytest.mark.filterwarnings("ignore:Input #.* not a double precision")
@pytest.mark.parametrize("backend", ["cpu", "masked"])
@pytest.mark.parametrize("rank", [1, 3])
def test_derivatives_of_every_order(backend, device, rank):
    torch.manual_seed(0)
    shapes = ((1, 2, *(3, 2, 2)[:rank]), (3, 2, *(3, 1, 2)[:rank]), (3,))
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    radius = torch.tensor([1, 0, -1], device=device)

    def function(x, w, bias):
        return OURS[rank](x, w, radius, bias, padding=(1, 0, 0)[:rank], backend=backend)

    # The function is linear in each input, so a step of 1 is exact and keeps float32's rounding small.
    options = {"eps": 1, "atol": 1e-4, "fast_mode": True, "nondet_tol": 1e-5}
    assert gradcheck(function, leaves, check_forward_ad=True, **options)
    assert gradgradcheck(function, leaves, check_fwd_over_rev=True, **options)


@pytest.mark.parametrize("backend", ["cpu", "auto"])
@pytest.mark.parametrize("geometry", GEOMETRIES[::2], ids=["1-D", "3-D"])
def test_one_compiled_graph(backend, geometry):
    torch.compiler.reset()
    check(torch.compile(on(backend, len(geometry["size"])), backend="aot_eager", fullgraph=True), "cpu", **geometry)


@pytest.mark.parametrize("backend", ["cpu", "masked"])
@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize("batch", [(), (0,), (2,)], ids=["unbatched", "empty", "batched"])
def test_the_whole_kernel_is_torchs_convolution_and_its_output_may_be_written_to(backend, device, rank, batch):
    torch.manual_seed(0)
    x = torch.randn(*batch, 2, *[5] * rank, device=device, requires_grad=True)
    w = torch.randn(3, 2, *[3] * rank, device=device, requires_grad=True)
    outputs = OURS[rank](x, w, None, backend=backend).relu_(), TORCHS[rank](x, w).relu_()
    actual, wanted = ((y, *torch.autograd.grad(y.square().sum(), (x, w))) for y in outputs)
    for found, value in zip(actual, wanted, strict=True):
        harness.assert_close(found, value, Case().tolerance)


@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize(
    "change",
    [
        lambda x, w: {"input": x[0, 0]},
        lambda x, w: {"input": x[None]},
        lambda x, w: {"input": x[:, :1]},
        lambda x, w: {"input": x[..., :2]},
        lambda x, w: {"input": x.double()},
        lambda x, w: {"weight": w[0]},
        lambda x, w: {"weight": w[..., None]},
        lambda x, w: {"bias": torch.ones(2)},
        lambda x, w: {"stride": 0},
        lambda x, w: {"stride": (1, 1)},
        lambda x, w: {"padding": -1},
        lambda x, w: {"padding": "full"},
        lambda x, w: {"padding": "same", "stride": 2},
        lambda x, w: {"dilation": 0},
        lambda x, w: {"groups": 3},
    ],
)
def test_what_torch_refuses_is_refused(rank, change):
    x, w = torch.ones(2, 2, *[5] * rank), torch.ones(4, 2, *[3] * rank)
    arguments = {"input": x, "weight": w} | change(x, w)
    with pytest.raises(RuntimeError):
        TORCHS[rank](**arguments)
    with pytest.raises(RuntimeError):
        OURS[rank](**arguments, radius=None)
    with pytest.raises(RuntimeError, match=next(iter(change(x, w)))):
        OURS[rank](**arguments, radius=0)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("channels", "groups", "side", "kernel"), [(64, 1, 32, 3), (128, 1, 16, 3), (128, 128, 16, 5)])
def test_auto_takes_usual_volumes(channels, groups, side, kernel, training):
    shapes = (2, channels, *[side] * 3), (channels, channels // groups, *[kernel] * 3)
    ones = (1, 1, 1)
    problem = describe(
        *shapes, "filter", ones, (kernel // 2,) * 3, ones, groups, False, torch.float32, torch.device("cpu")
    )
    assert select.decide("auto", problem, (training,) * 3).choices[0].backend == "cpu"
