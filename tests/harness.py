"""One description of a test case, and one check that holds any backend to the float64 reference.

    check("cpu", Case(channels=17, kernel=5, stride=2))      # through conv2d and autograd
    check("cpu", Case(), variant="direct")                   # each pass that offers this variant
    check_variants("cpu", Case())                            # every variant of every pass

A backend is found by its name, and runs inside the `fixture` of tests/backends/<name>/fixture.py.
"""

import contextlib
import dataclasses
import importlib
import math
from typing import NamedTuple
from unittest import mock

import torch

import sdc_fast
from sdc_fast import _compat, backends
from sdc_fast._core import memo
from sdc_fast._core.arguments import encode
from sdc_fast._core.checks import radius_kind
from sdc_fast._core.problem import describe, looks_channels_last
from sdc_fast._dispatch import autotune, candidates, plan
from sdc_fast.backends.base import Pass
from sdc_fast.rings import outer_ring, scale_dtype, tap_rings

BACKENDS = (*backends.NAMES, "auto")
# The largest error, over the largest expected magnitude.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
TF32_TOLERANCE = 2e-3
DTYPES = tuple(TOLERANCES)
LAYOUTS = ("contiguous", "channels_last", "channel_slice", "transposed", "offset", "offset_channels_last", "strided")
# Every backend must take float32 with one radius a filter. These promise more, and may refuse only the rest.
PROMISED_DTYPES = {"triton": DTYPES, "cpu": DTYPES[1:], "masked": DTYPES, "auto": DTYPES}
PROMISED_RADII = {
    **dict.fromkeys(("triton", "cpu"), ("filter", "sample", "connection")),
    **dict.fromkeys(("masked", "auto"), ("filter", "sample", "connection", "both")),
}
RESULTS = ("output", "input gradient", "weight gradient", "bias gradient")


@dataclasses.dataclass(frozen=True, repr=False)
class Case:
    """One problem and the seed of its data. Sizes are an integer or a tuple. Its repr can be pasted into a test."""

    batch: int | None = 2  # None: no batch dimension.
    channels: int = 4
    filters: int = 6
    size: int | tuple = (7, 6)
    kernel: int | tuple = 3
    stride: int | tuple = 1
    padding: int | tuple | str = 1
    dilation: int | tuple = 1
    groups: int = 1
    per: str = "filter"  # Or "sample", "connection", "both".
    # None: every radius from -1 to R, shuffled. A float: a draw at that rate. An integer or a tuple: those, repeated.
    radius: int | float | tuple | None = None
    dtype: torch.dtype = torch.float32
    layout: str = "contiguous"  # The input's; one of LAYOUTS.
    weight_layout: str = "contiguous"
    gradient_layout: str | None = None  # None: as the input. Also "expanded", all strides 0.
    bias: bool = True
    scale: bool = False
    needs: tuple = (True, True, True)  # Which of input, weight and bias get a gradient.
    mean: float = 0.0  # Of the input.
    tf32: bool = False
    seed: int = 0
    rank: int = 2

    def __repr__(self):
        changed = (field.name for field in dataclasses.fields(self) if getattr(self, field.name) != field.default)
        return f"Case({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def axes(self, value):
        return (value,) * self.rank if isinstance(value, int) else tuple(value)

    @property
    def options(self):
        return {"stride": self.stride, "padding": self.padding, "dilation": self.dilation, "groups": self.groups}

    @property
    def tolerance(self):
        return TF32_TOLERANCE if self.tf32 and self.dtype == torch.float32 else TOLERANCES[self.dtype]

    @property
    def out_size(self):
        if self.padding == "same":
            return self.axes(self.size)
        padding = 0 if self.padding == "valid" else self.padding
        axes = zip(*map(self.axes, (self.size, self.kernel, self.stride, padding, self.dilation)), strict=True)
        return tuple((size + 2 * p - d * (k - 1) - 1) // s + 1 for size, k, s, p, d in axes)

    @property
    def radius_shape(self):
        samples, connections = 1 if self.batch is None else self.batch, self.channels // self.groups
        return {
            "filter": (self.filters,),
            "sample": (samples, self.filters, 1),
            "connection": (1, self.filters, connections),
            "both": (samples, self.filters, connections),
        }[self.per]


class Operands(NamedTuple):
    x: torch.Tensor
    w: torch.Tensor
    radius: torch.Tensor
    bias: torch.Tensor | None
    scale: torch.Tensor | None
    dy: torch.Tensor


def pair(value):
    return (value, value) if isinstance(value, int) else tuple(value)


@contextlib.contextmanager
def fixture(backend):
    """Yield the device on which the backend's own kernels run here."""
    try:
        # On a GPU every variant that is tuned costs a compilation. `check_variants` reaches the others.
        with _fixture_module(backend).fixture() as device, mock.patch.object(candidates, "MAX_VARIANTS", 1):
            yield device
    finally:
        autotune.forget()  # What a backend accepts inside its fixture, it may refuse outside.


def simulated(backend):
    """Say whether the backend runs on an interpreter or emulator here, so that cases must be few and small."""
    return _fixture_module(backend).simulated()


def _fixture_module(backend):
    return importlib.import_module(f"tests.backends.{'masked' if backend == 'auto' else backend}.fixture")


def arrange(values, layout):
    """Return the same values in another layout. Storage that holds no element is NaN, to show stray reads."""
    n, c, *size = values.shape

    def blank(*shape):
        return values.new_full(shape, math.nan)

    make = {
        "contiguous": lambda: blank(n, c, *size),
        "channels_last": lambda: blank(n, *size, c).movedim(-1, 1),
        "channel_slice": lambda: blank(n, *size, c + 3).movedim(-1, 1)[:, 1 : c + 1],
        "transposed": lambda: blank(c, n, *size[::-1]).permute(1, 0, *range(len(size) + 1, 1, -1)),
        "offset": lambda: blank(values.numel() + 1)[1:].view(n, c, *size),
        "offset_channels_last": lambda: blank(values.numel() + 1)[1:].view(n, *size, c).movedim(-1, 1),
        "strided": lambda: blank(n, c, size[0] + 1, *size[1:], 2)[:, :, 1:, ..., 0],
    }
    if layout == "expanded":
        return values.new_full((), 0.75).expand(values.shape)
    return make[layout]().copy_(values)


def live_taps(radius, weight_shape):
    """Mark the weights that some sample uses."""
    radius = radius[None, :, None] if radius.dim() == 1 else radius
    rings = tap_rings(weight_shape[2:], radius.device)
    return (rings <= radius[(..., *[None] * rings.dim())]).any(0).expand(weight_shape)


def operands(case, device="cpu", positive=False):
    """Make the case's tensors. Weights that no sample uses are NaN."""
    generator, drawn_on = torch.Generator().manual_seed(case.seed), "meta" if device == "meta" else "cpu"

    def normal(*shape, mean=0.0):
        values = torch.randn(shape, generator=generator, dtype=torch.float64, device=drawn_on) + mean
        return (values.abs() if positive else values).to(device, case.dtype)

    rings, count = outer_ring(case.kernel) + 1, math.prod(case.radius_shape)
    if case.radius is None:
        radius = rings - 1 - torch.randperm(count, generator=generator) % (rings + 1)
    elif isinstance(case.radius, float):
        radius = sdc_fast.sample_radius(count, case.kernel, case.radius, generator=generator)
    else:
        radius = torch.tensor(case.radius).flatten().repeat(count)[:count]
    radius = radius.view(case.radius_shape).to(device)
    batch = 1 if case.batch is None else case.batch
    x = arrange(normal(batch, case.channels, *case.axes(case.size), mean=case.mean), case.layout)
    w = normal(case.filters, case.channels // case.groups, *case.axes(case.kernel))
    w = arrange(torch.where(live_taps(radius, w.shape), w, math.nan), case.weight_layout)
    dy = arrange(normal(batch, case.filters, *case.out_size), case.gradient_layout or case.layout)
    bias = normal(case.filters) if case.bias else None
    scale = (0.5 + torch.rand(rings, generator=generator)).to(device, scale_dtype(case.dtype)) if case.scale else None
    return (
        Operands(x, w, radius, bias, scale, dy)
        if case.batch is not None
        else Operands(x[0], w, radius, bias, scale, dy[0])
    )


def problem_of(case, device="cpu"):
    """Describe the case as a backend sees it. Named padding counts as none."""
    x, w, radius, *_ = operands(case.but(radius=0), "meta")
    x = x if case.batch is not None else x[None]
    shape, padding = x.shape, case.padding
    if isinstance(padding, str):
        reach = (d * (k - 1) for d, k in zip(case.axes(case.dilation), case.axes(case.kernel), strict=True))
        shape, padding = (*shape[:2], *(out + r for out, r in zip(case.out_size, reach, strict=True))), 0
    settings = (*map(case.axes, (case.stride, padding, case.dilation)), case.groups)
    channels_last = any(looks_channels_last(t.shape, t.stride()) for t in (x, w))
    per = radius_kind(radius.shape, shape[0], w.shape)
    problem = describe(shape, w.shape, per, *settings, channels_last, case.dtype, torch.device(device))
    return problem._replace(bias=case.bias, tf32=case.tf32 and case.dtype == torch.float32)


def encoded(tensors):
    """Return the levels and the ring table that a backend's plan takes for these operands."""
    return encode(tensors.w.dim() - 2, tensors.x, tensors.w, tensors.radius, tensors.bias, tensors.scale)


def refusal(backend, case, device):
    """Say why the backend declines the case. Call it inside the backend's fixture."""
    return None if backend == "auto" else backends.load(backend).refusal(problem_of(case, device))


def allowed_refusal(backend, case, device):
    """`refusal`, but it is a failure to refuse what the backend promises to take."""
    reason = refusal(backend, case, device)
    dtypes, radii = PROMISED_DTYPES.get(backend, (torch.float32,)), PROMISED_RADII.get(backend, ("filter",))
    assert reason is None or case.dtype not in dtypes or case.per not in radii, f"{backend} refuses {case}: {reason}"
    return reason


def acceptable(backend, case, device):
    """Return the case, or the nearest one that the backend takes."""
    nearest = (case, case.but(per="filter"), case.but(dtype=torch.float32), case.but(per="filter", dtype=torch.float32))
    return next(near for near in nearest if allowed_refusal(backend, near, device) is None)


def _differentiate(convolve, case, tensors, **keywords):
    x, w, radius, bias, scale, dy = tensors
    leaves = [
        None if t is None else t.detach().requires_grad_(needed)
        for t, needed in zip((x, w, bias), case.needs, strict=True)
    ]
    y = convolve(leaves[0], leaves[1], radius, leaves[2], **case.options, ring_scale=scale, **keywords)
    wanted = [t for t in leaves if t is not None and t.requires_grad]
    found = iter(torch.autograd.grad(y, wanted, dy) if wanted else ())
    return y.detach(), *(next(found) if t is not None and t.requires_grad else None for t in leaves)


def run(backend, case, tensors):
    """Return the output and the three gradients (None if not needed), through `conv2d` and autograd."""
    return _differentiate(getattr(sdc_fast, f"conv{case.rank}d"), case, tensors, backend=backend)


def expected(case, tensors):
    """Return what `run` should, from the reference in float64 on the CPU."""
    wide = (t if t is None else t.to("cpu", torch.float64 if t.is_floating_point() else t.dtype) for t in tensors)
    return _differentiate(getattr(sdc_fast.reference, f"conv{case.rank}d"), case, Operands(*wide))


def assert_close(actual, wanted, tolerance, what="result"):
    """Hold the largest error to ``tolerance`` times the largest expected magnitude. A NaN fails."""
    assert actual.shape == wanted.shape, what
    if wanted.numel():
        error = (actual.detach().cpu().double() - wanted.detach().cpu()).abs().max().item()
        largest = wanted.detach().abs().max().item()
        assert error <= tolerance * largest, f"{what}: error {error:.3g} beside a largest magnitude of {largest:.3g}"


def assert_results(case, actual, wanted):
    """Compare the output and the gradients."""
    for name, found, value in zip(RESULTS, actual, wanted, strict=True):
        assert (found is None) == (value is None), f"{name} of {case}"
        if found is not None:
            assert found.dtype == case.dtype, f"{name} of {case}"
            assert_close(found, value, case.tolerance, f"{name} of {case}")


@contextlib.contextmanager
def precision(tf32):
    """Switch TF32 convolutions on or off."""
    flags = torch.backends.cudnn.conv
    before = flags.fp32_precision
    flags.fp32_precision = "tf32" if tf32 else "ieee"
    try:
        yield
    finally:
        flags.fp32_precision = before


@contextlib.contextmanager
def _poisoned_allocations():
    """Fill fresh floating-point tensors with NaN, so that an element that no kernel writes cannot pass by luck."""

    def poisoning(allocate):
        def poisoned(*args, **keywords):
            tensor = allocate(*args, **keywords)
            return tensor.fill_(math.nan) if tensor.is_floating_point() and not tensor.requires_grad else tensor

        return poisoned

    allocators = {name: poisoning(getattr(torch, name)) for name in ("empty", "empty_like", "empty_strided")}
    memo.forget()  # A plan holds its allocators.
    with (
        mock.patch.multiple(torch, **allocators),
        mock.patch.object(_compat, "empty_on_cpu", poisoning(_compat.empty_on_cpu)),
    ):
        yield
    memo.forget()


def _well_posed(case, device):
    """Return operands and expected results.

    A result of very few sums can cancel to nearly nothing by chance, and then says nothing of the size of its terms.
    Such a case gets positive data.
    """
    tensors = operands(case, device, positive=case.filters < 3 and case.bias)
    wanted = expected(case, tensors)
    if any(t is not None and 0 < t.count_nonzero() < 8 for t in wanted[:3]):
        tensors = operands(case, device, positive=True)
        wanted = expected(case, tensors)
    return tensors, wanted


def _run_variant(backend, case, tensors, variant):
    """Call the backend itself for each pass that offers the variant. The other results are None."""
    assert case.batch and not isinstance(case.padding, str), "variants take a batch and numeric padding"
    x, w, _, bias, _, dy = tensors
    module, problem = backends.load(backend), problem_of(case, x.device)
    assert module.refusal(problem) is None
    offered = [variant in module.variants(problem, which) for which in Pass]
    assert any(offered), f"{backend} has no variant {variant!r} for {case}"
    needs = (offered[1] and case.needs[0], offered[2] and case.needs[1], offered[2] and case.needs[2] and case.bias)
    firsts = plan.first_choices(backend, problem)
    choices = tuple(plan.Choice(backend, variant) if yes else first for yes, first in zip(offered, firsts, strict=True))
    with torch.no_grad():
        y = module.plan_forward(problem, variant)(x, w, bias, *encoded(tensors)) if offered[0] else None
        gradients = plan.bind_backward(problem, choices, needs)(dy, x, w, *encoded(tensors))
    return (y, *gradients), (offered[0], *needs)


def _storage_bytes(tensors):
    return [t.new_empty(0, dtype=torch.uint8).set_(t.untyped_storage()).clone() for t in tensors if t is not None]


def check(backend, case, variant=None, *, device=None):
    """Hold a backend to the reference, for the output and all three gradients, and return those four.

    Also checked: dead weights, which are NaN, reach nothing and get a gradient of exactly 0; no operand is written
    to; every element is written; results have the problem's memory format. With ``variant``, only the passes that
    offer it run. A refusal raises. Pass ``device`` if you are inside a fixture already.
    """
    with fixture(backend) if device is None else contextlib.nullcontext(device) as device, precision(case.tf32):
        tensors, wanted = _well_posed(case, device)
        before = _storage_bytes(tensors)
        with _poisoned_allocations():
            if variant is None:
                actual = run(backend, case, tensors)
            else:
                actual, ran = _run_variant(backend, case, tensors, variant)
                wanted = [value if kept else None for value, kept in zip(wanted, ran, strict=True)]
    assert_results(case, actual, wanted)
    assert all(map(torch.equal, before, _storage_bytes(tensors))), f"an operand of {case} was written to"
    if actual[2] is not None:
        dead = ~live_taps(tensors.radius, tensors.w.shape)
        assert not actual[2][dead].any(), f"a dead weight of {case} has a gradient"
    if case.batch and case.padding != "same":
        memory_format = problem_of(case).memory_format
        # Where torch differentiates plain operations, it lays out the gradients itself, as it does for F.conv2d.
        ours = variant is not None or backend not in ("masked", "auto")
        for name, found in zip(RESULTS[: 3 if ours else 1], actual, strict=False):
            assert found is None or found.is_contiguous(memory_format=memory_format), f"layout of {name} of {case}"
    return actual


def check_variants(backend, case, *, device=None):
    """`check` every variant of every pass, and return their names."""
    with fixture(backend) if device is None else contextlib.nullcontext(device) as device, precision(case.tf32):
        problem = problem_of(case, device)
        names = list(dict.fromkeys(name for which in Pass for name in backends.load(backend).variants(problem, which)))
        for name in names:
            check(backend, case, name, device=device)
    return names


def random_case(rng, small=False, rank=2, **fixed):
    """Draw a valid case with a `random.Random`. ``small`` suits a simulated backend. ``fixed`` fields are kept."""

    def sizes(*choices):
        first = rng.choice(choices)
        return first if rng.random() < 0.7 else (first, *(rng.choice(choices) for _ in range(rank - 1)))

    widths = (1, 2, 3, 4, 5, 8, 17) if small else (1, 2, 3, 4, 7, 8, 16, 17, 24, 32, 33, 48, 65)
    kind = rng.choice(("dense", "dense", "depthwise", "grouped"))
    if kind == "dense":
        groups, channels, filters = 1, rng.choice(widths), rng.choice(widths)
    elif kind == "depthwise":
        groups = rng.choice(widths)
        channels, filters = groups, groups * rng.choice((1, 1, 1, 2, 3))
    else:
        groups = rng.randint(2, 3 if small else 4)
        channels, filters = (groups * rng.choice(widths[: len(widths) * 3 // 4]) for _ in range(2))
    large_kernels = () if small or rank == 3 else (6, 7, 9, 13) if kind == "depthwise" else (7,)
    layout = rng.choice(LAYOUTS[:2] * 3 + LAYOUTS)
    fields = {
        "batch": rng.choice((1, 2, 3) if small else (1, 2, 3, 5, 8)),
        "channels": channels,
        "filters": filters,
        "groups": groups,
        "kernel": sizes(3, 3, 3, 3, 1, 2, 4, 5, *large_kernels),
        "stride": sizes(1, 1, 1, 1, 2, 2, 3),
        "dilation": sizes(1, 1, 1, 1, 1, 1, 2, 3),
        "per": rng.choice(("filter",) * 5 + ("sample", "sample", "connection", "both")),
        "radius": rng.choice((None, None, None, None, 0.1, 0.5, 0.9, 0, -1, 99, (-7, 1, 40, 0))),
        "dtype": rng.choice((torch.float32,) * 4 + DTYPES),
        "layout": layout,
        "weight_layout": rng.choice(("contiguous",) * 7 + LAYOUTS),
        "gradient_layout": rng.choice((None,) * 8 + (*LAYOUTS, "expanded")),
        "bias": rng.random() < 0.5,
        "scale": rng.random() < 0.5,
        "needs": rng.choice(((True, True, True),) * 6 + ((True, False, False), (False, True, True))),
        "seed": rng.randint(0, 9999),
    } | fixed
    axes = Case(rank=rank).axes
    kernel, dilation = axes(fields["kernel"]), axes(fields["dilation"])
    centred = tuple(d * (k - 1) // 2 for k, d in zip(kernel, dilation, strict=True))
    fields.setdefault("padding", centred if rng.random() < 0.5 else sizes(0, 0, 1, 2, 4))
    least = (d * (k - 1) + 1 - 2 * p for k, d, p in zip(kernel, dilation, axes(fields["padding"]), strict=True))
    margin = 6 if small else {1: 300, 2: 18, 3: 8}[rank]
    fields.setdefault("size", tuple(max(1, size) + rng.randint(0, margin) for size in least))
    return Case(**fields, rank=rank)


def large_case(rng, case, multiplications=2e8):
    """Give a case random widths, maps and a batch of up to real sizes, at which kernels divide their work otherwise."""

    def spread(high):
        return round(high ** math.sqrt(rng.random()))

    def width(high):
        return spread(high) if rng.random() < 0.5 else 8 * spread(high // 8)

    kernel, dilation, padding = map(case.axes, (case.kernel, case.dilation, case.padding))
    least = [max(d * (k - 1) + 1 - 2 * p, 1) for k, d, p in zip(kernel, dilation, padding, strict=True)]
    depth, multiplier = case.channels // case.groups, case.filters // case.groups
    if case.groups == 1:
        groups, channels, filters = 1, width(640), width(640)
    elif depth == 1:
        groups, channels, filters = width(1536), 1, multiplier
    else:
        groups, channels, filters = 1 + spread(32), spread(64), spread(64)
    sizes = [spread(128), *(spread({1: 8000, 2: 300, 3: 48}[case.rank]) for _ in least)]
    # A float64 element costs the reference as much as some 30 multiplications.
    pixel = groups * (channels * filters * math.prod(kernel) / math.prod(case.axes(case.stride)))
    pixel += 30 * groups * (channels + filters)
    while max(sizes) > 1 and pixel * math.prod(sizes) > multiplications:
        axis = rng.randrange(len(sizes))
        sizes[axis] = max(sizes[axis] * 2 // 3, 1)
    size = tuple(map(max, least, sizes[1:]))
    return case.but(batch=sizes[0], channels=groups * channels, filters=groups * filters, groups=groups, size=size)
