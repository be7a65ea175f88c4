"""torch.compile. Inductor builds C++, which is slow, so most tests stop at the graphs that it would be given."""

import functools
from contextlib import nullcontext

import pytest
import torch
from timm.layers import Conv2dSame, ScaledStdConv2d
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.compile_fx import compile_fx
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import sdc_fast
from sdc_fast._core import call, ops
from sdc_fast._core.arguments import encode
from sdc_fast._core.passes import Passes
from sdc_fast.nn import state
from tests import harness
from tests.nn.models import Branched, Causal, Wrapped, assert_same, images, on_cpu_backends, oracle, small_model, step


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Start anew, and have Inductor draw as eager mode does. Its caches do not know when our operators change."""
    torch.compiler.reset()
    with torch._inductor.config.patch(fallback_random=True, fx_graph_cache=False):
        yield


def compiled(function, compiler="aot_eager", **options):
    counter = CompileCounterWithBackend(compiler)
    return torch.compile(function, backend=counter, fullgraph=True, **options), counter


def traced_operators(function, *args, **options):
    """Return the names of the operators in the forward graph."""
    names = set()

    def record(graph, inputs):
        names.update(str(node.target).rsplit(".", 1)[0] for node in graph.graph.nodes)
        return graph

    with torch.no_grad():
        torch.compile(function, backend=aot_autograd(fw_compiler=record), fullgraph=True, **options)(*args)
    return names


@pytest.mark.parametrize(
    ("compiler", "backend", "per"),
    [
        ("inductor", "cpu", "filter"),
        ("aot_eager", "auto", "filter"),
        ("aot_eager", "masked", "sample"),
        ("aot_eager", "auto", "sample"),
        pytest.param("aot_eager", "cpu", "connection", marks=pytest.mark.exhaustive),
        pytest.param("inductor", "cpu", "sample", marks=pytest.mark.exhaustive),
        pytest.param("inductor", "auto", "filter", marks=pytest.mark.exhaustive),
        pytest.param("inductor", "masked", "sample", marks=pytest.mark.exhaustive),
        pytest.param("inductor", "masked", "connection", marks=pytest.mark.exhaustive),
    ],
)
def test_one_graph_serves_every_batch_size_and_rate(compiler, backend, per):
    model = nn.Sequential(small_model(backend, 0.8, per=per), sdc_fast.MixConv2d(4, (1, 3), backend=backend))
    scheduler = sdc_fast.RateScheduler(model, sdc_fast.schedules.linear(4))
    forward, counter = compiled(model, compiler)

    def with_dynamic_batch(x):
        torch._dynamo.mark_dynamic(x, 0)
        return forward(x)

    for batch in (2, 3, 5, 9, 2):
        wanted = step(oracle(model), images(batch), batch)
        found = step(model, images(batch), batch, forward=with_dynamic_batch, before_backward=scheduler.step)
        assert_same(found, wanted)
        model[0][2].rate /= 2
    assert counter.frame_count == 1


@pytest.mark.parametrize("backend", ["cpu", pytest.param("masked", marks=pytest.mark.exhaustive)])
def test_inductors_own_generator_draws_at_the_current_rate(backend):
    layer = sdc_fast.SDConv2d(1, 4000, 3, bias=False, rate=0, backend=backend)
    nn.init.ones_(layer.weight)
    forward, counter = compiled(layer, "inductor")
    x = torch.ones(1, 1, 3, 3)
    with torch.no_grad(), torch._inductor.config.patch(fallback_random=False):
        torch.manual_seed(0)
        assert_same([forward(x)], [torch.full((1, 4000, 1, 1), 9)])
        layer.rate = 0.5
        first, second = forward(x), forward(x)
    values, counts = first.round(decimals=2).unique(return_counts=True)
    assert values.tolist() == pytest.approx([0, 1 / 0.75, 1 / 0.75 + 8 / 0.5], abs=0.01)
    assert (counts / 4000).tolist() == pytest.approx([0.25, 0.25, 0.5], abs=0.03)
    assert not torch.equal(first, second)
    assert counter.frame_count == 1


@on_cpu_backends
def test_dynamic_image_sizes(backend):
    layer = sdc_fast.SDConv2d(3, 8, 3, stride=2, padding=1, rate=0.5, backend=backend)
    forward, _ = compiled(layer, dynamic=True)
    for batch, size in ((2, (7, 6)), (4, (9, 12))):
        x = images(batch, size=size).contiguous(memory_format=torch.channels_last)
        with torch._dynamo.config.patch(error_on_recompile=True):
            found = step(layer, x, forward=forward)
        assert_same(found, step(oracle(layer), x))
        assert found[0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("dynamic", "backend"), [(False, "auto"), (True, "cpu"), pytest.param(True, "auto", marks=pytest.mark.exhaustive)]
)
def test_the_function(dynamic, backend):
    case = harness.Case(kernel=(4, 3), padding="same", groups=2, scale=True)
    x, w, radius, bias, scale, dy = tensors = harness.operands(case)
    convolve, _ = compiled(sdc_fast.conv2d, dynamic=dynamic)
    leaves = [tensor.detach().requires_grad_() for tensor in (x, w, bias)]
    y = convolve(*leaves[:2], radius.int(), leaves[2], **case.options, ring_scale=scale, backend=backend)
    harness.assert_results(case, (y, *torch.autograd.grad(y, leaves, dy)), harness.expected(case, tensors))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("backend", "dtype", "operator"),
    [
        ("auto", torch.float64, "aten.convolution"),
        ("masked", torch.float32, "aten.convolution"),
        ("auto", torch.float32, "sdc_fast.conv2d"),
        ("cpu", torch.float32, "sdc_fast.conv2d"),
    ],
)
def test_the_compiler_sees_plain_operations_unless_a_kernel_of_ours_runs(backend, dtype, operator, dynamic):
    layer = sdc_fast.SDConv2d(32, 32, 7, padding=3, groups=32, dtype=dtype, backend=backend)
    names = traced_operators(layer, images(4, 32, (14, 14)).to(dtype), dynamic=dynamic)
    assert names & {"aten.convolution", "sdc_fast.conv2d"} == {operator}


@on_cpu_backends
@pytest.mark.parametrize("how", ["reentrant", "non-reentrant", "budget"])
def test_recomputation_uses_the_same_radii(how, backend):
    model = small_model(backend)
    scheduler = sdc_fast.RateScheduler(model, lambda step: 1 / (step + 1))
    wanted = step(oracle(model), images())
    forward, _ = compiled(
        model if how == "budget" else lambda x: checkpoint(model, x, use_reentrant=how == "reentrant")
    )
    with torch._functorch.config.patch(activation_memory_budget=0.3 if how == "budget" else 1):
        assert_same(step(model, images(), forward=forward, before_backward=scheduler.step), wanted)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_compiled_layer_inside_an_eager_checkpoint_is_right_or_refused(reentrant, compiler):
    layer, x = sdc_fast.SDConv2d(3, 8, 3, rate=0.8, backend="cpu"), images()
    scheduler = sdc_fast.RateScheduler(layer, lambda step: 1 / (step + 1))
    graph = compiled(layer, compiler)[0]
    step(layer, x, forward=graph)  # What is compiled outside a checkpoint has no check, and must not serve inside one.
    forward = functools.partial(checkpoint, graph, use_reentrant=reentrant)
    for _ in range(3):
        assert_same(step(layer, x, forward=forward), step(oracle(layer), x))
        scheduler.step()
    with pytest.raises(RuntimeError, match="call backward before the change"):
        step(layer, x, forward=forward, before_backward=scheduler.step)
    with sdc_fast.sampling(layer.eval()):
        y = forward(x.requires_grad_())
    with pytest.raises(RuntimeError, match="call backward before the change"):
        y.sum().backward()


def eager_inner_compile(graph, inputs, **options):
    """Run the graphs that Inductor has rewritten and partitioned, without building C++ for them."""
    return make_boxed_func(graph.forward)


@pytest.mark.parametrize(
    ("where", "budget", "backend"),
    [
        ("global", 0.01, "masked"),
        ("global", 0, "cpu"),
        ("region", 0.5, "cpu"),
        ("region", 0.01, "masked"),
        ("region", 0, "masked"),
        ("aggressive", 1, "masked"),
    ],
)
def test_a_memory_budget_does_not_make_inductor_draw_again(where, budget, backend):
    """The output is linear in the weight, so the gradients give back the output only if they saw the same radii."""
    if where == "region" and not hasattr(torch.autograd.graph, "region_activation_memory_budget"):
        pytest.skip("this torch has no budget for a region")
    layer = sdc_fast.SDConv2d(8, 32, 3, bias=False, rate=0.5, backend=backend)

    def function(x):
        with torch.autograd.graph.region_activation_memory_budget(budget) if where == "region" else nullcontext():
            return nn.functional.dropout(x.detach()), torch.cat([layer(x * 2), layer(x * 2)]).sum(-1)

    settings = {"global": {"activation_memory_budget": budget}, "aggressive": {"aggressive_recomputation": True}}
    forward = torch.compile(
        function, backend=functools.partial(compile_fx, inner_compile=eager_inner_compile), fullgraph=True
    )
    x = images(2, 8).requires_grad_()
    with torch._functorch.config.patch(settings.get(where, {})), torch._inductor.config.patch(fallback_random=False):
        _, y = forward(x)
        dx, dw = torch.autograd.grad(y, (x, layer.weight), y)
    assert not torch.equal(y[:2], y[2:])
    assert_same([(dw * layer.weight).sum((1, 2, 3)), (dx * x).sum()], [y.square().sum((0, 2)), y.square().sum()])


def test_a_gpus_fixed_addresses_leave_a_pending_backward_alone(monkeypatch):
    monkeypatch.setattr(state, "_replays_graphs", lambda device: True)
    model = small_model("cpu")
    scheduler = sdc_fast.RateScheduler(model, lambda step: 1 / (step + 1))
    forward, counter = compiled(model)
    address = model[2]._sdc_fast.for_graphs.values.data_ptr()
    for _ in range(3):
        wanted = step(oracle(model), images())
        assert_same(step(model, images(), forward=forward, before_backward=scheduler.step), wanted)
    assert model[2]._sdc_fast.for_graphs.values.data_ptr() == address
    assert counter.frame_count == 1


@pytest.mark.gpu
def test_a_gpus_tuning_rate_reaches_the_operator_though_the_compiler_makes_floats_dynamic(monkeypatch):
    seen, passes_for = [], ops.passes_for
    monkeypatch.setattr(ops, "passes_for", lambda *args: seen.append(args[1].tuning_rate) or passes_for(*args))
    layer = sdc_fast.SDConv2d(4, 8, 3, padding=1, backend="cuda").cuda()
    forward, _ = compiled(layer)
    for layer.rate in (0.1, 0.5):
        forward(images(3, 4, device="cuda"))
        assert seen[-1] == layer.rate


def test_a_weight_moved_behind_the_layers_back():
    with torch.device("meta"):
        model = nn.Sequential(sdc_fast.SDConv2d(3, 6, 3, rate=0.5, bias=False), sdc_fast.MixConv2d(6, bias=False))
    for layer in model:
        layer.weight = nn.Parameter(torch.randn(layer.weight.shape))
    assert_same(step(model, images(), forward=compiled(model)[0]), step(oracle(model), images()))


def test_equal_layers_share_one_graph():
    layers = [sdc_fast.SDConv2d(3, 8, 3, rate=rate, backend="cpu") for rate in (0.1, 0.7)]
    forward, counter = compiled(lambda layer, x: layer(x))
    for layer in layers:
        assert_same(step(layer, images(), forward=lambda x, layer=layer: forward(layer, x)), step(layer, images()))
    assert counter.frame_count == 1


def test_convert_modes_and_revert_reach_a_compiled_model():
    layer, x = nn.Conv2d(8, 32, 3), images(2, 8)
    forward, _ = compiled(nn.Sequential(layer), "eager")
    wanted = forward(x)
    sdc_fast.convert(forward, 0.5)
    assert not torch.equal(forward(x), wanted)
    with sdc_fast.sampling(forward, False):
        assert torch.equal(forward(x), wanted)
    assert torch.equal(forward.eval()(x), wanted)
    assert torch.equal(sdc_fast.revert(forward).train()(x), wanted)


def test_a_sampling_block_inside_a_compiled_function():
    model = small_model("cpu").eval()
    scheduler = sdc_fast.RateScheduler(model, lambda step: 1 / (step + 1))

    def difference(x):
        with sdc_fast.sampling(model):
            drawn = model(x)
        return drawn - model(x)

    forward, counter = compiled(difference, "eager")
    for _ in range(2):
        assert_same(step(model, images(), forward=forward)[:2], step(model, images(), forward=difference)[:2])
        scheduler.step()
    assert counter.frame_count == 1


def test_a_forward_pass_that_is_compiled_as_a_patch():
    layer, x = sdc_fast.convert(nn.Conv2d(8, 8, 3), 0.5), images(2, 8)
    twin = oracle(layer)
    layer.forward, counter = compiled(layer.forward, "eager")
    for _ in range(2):
        assert_same(step(layer, x), step(twin, x))
    assert counter.frame_count == 1


def custom_model():
    torch.manual_seed(0)
    patched = nn.Conv2d(8, 8, 3)
    patched.forward = patched.forward
    layers = [Conv2dSame(8, 8, 3, stride=2), ScaledStdConv2d(8, 8, 3), Wrapped(8, 8, 3), Branched(8, 8, 3), patched]
    return nn.Sequential(
        *layers, nn.Flatten(2), Causal(8, 8, 3), nn.Unflatten(2, (1, 2, -1)), nn.Conv3d(8, 8, 3, padding=1)
    )


@pytest.mark.parametrize(
    ("drawing", "backend"), [(True, "cpu"), (False, "auto"), pytest.param(False, "cpu", marks=pytest.mark.exhaustive)]
)
def test_subclasses_patches_and_other_ranks_make_one_graph(drawing, backend):
    model, x = sdc_fast.accelerate(custom_model(), backend=backend), images(2, 8, (12, 13))
    if drawing:
        scheduler = sdc_fast.RateScheduler(sdc_fast.convert(model, 0.5, exclude="*.side"), lambda step: step / 2)
    forward, counter = compiled(model)
    for _ in range(2):
        assert_same(step(model, x, forward=forward), step(model if drawing else custom_model(), x))
        if drawing:
            scheduler.step()
    assert counter.frame_count == 1
    assert backend == "auto" or "aten.convolution" not in traced_operators(model.eval(), x)


def test_a_subclass_inside_a_compiled_checkpoint():
    layer, x = sdc_fast.convert(Branched(8, 8, 3), 0.5), images(2, 8)
    forward, _ = compiled(lambda x: checkpoint(layer, x, use_reentrant=False))
    assert_same(step(layer, x, forward=forward), step(layer, x))


@pytest.mark.parametrize("where", ["before", pytest.param("after", marks=pytest.mark.exhaustive)])
def test_a_subclass_that_breaks_the_graph(where):
    class Breaking(nn.Conv2d):
        def forward(self, x):
            if where == "before":
                torch._dynamo.graph_break()
            y = super().forward(x.sin())
            if where == "after":
                torch._dynamo.graph_break()
            return y.sin()

    model, x = sdc_fast.convert(nn.Sequential(Breaking(8, 8, 3), Breaking(8, 8, 3)), 0.5), images(2, 8)
    scheduler, forward = (
        sdc_fast.RateScheduler(model, lambda step: 1 / (step + 1)),
        torch.compile(model, backend="aot_eager"),
    )
    for _ in range(3):
        assert_same(step(model, x, forward=forward), step(model, x))
        scheduler.step()


def test_a_compiled_subclass_that_makes_no_convolution_warns():
    class Slim(nn.Conv2d):
        def forward(self, x):
            return nn.functional.conv2d(x, self.weight[:4])

    with pytest.warns(UserWarning, match="draws nothing"):
        compiled(sdc_fast.convert(Slim(8, 8, 3)), "eager")[0](images(2, 8))


def test_a_compiled_subclass_keeps_its_own_rate():
    class Atrous(nn.Conv2d):
        def forward(self, x):
            return super().forward(x) * self.rate * self.per

    layer = Atrous(8, 8, 3)
    layer.rate, layer.per = 2, nn.Buffer(torch.tensor(3.0))
    sdc_fast.convert(layer, 0.5)
    assert_same(step(layer, images(2, 8), forward=compiled(layer, "eager")[0]), step(layer, images(2, 8)))


def test_every_backend_under_the_compiler(backend, device):
    torch.manual_seed(0)
    layer, x = sdc_fast.SDConv2d(4, 8, 3, padding=1, rate=0.8, backend=backend).to(device), images(3, 4, device=device)
    scheduler = sdc_fast.RateScheduler(layer, lambda step: 1 / (step + 1))
    forward, counter = compiled(layer, "inductor" if device.type == "cuda" else "aot_eager")
    for _ in range(2):
        wanted = step(oracle(layer), x)
        assert_same(step(layer, x, forward=forward, before_backward=scheduler.step), wanted)
    assert counter.frame_count == 1


def test_a_second_derivative_through_the_operator():
    def penalty(forward):
        return lambda x: torch.autograd.grad(forward(x).sin().sum(), x, create_graph=True)[0]

    model = small_model("cpu")
    twin = oracle(model)
    found = step(model, images(), forward=penalty(compiled(model, "eager")[0]))
    assert_same(found, step(twin, images(), forward=penalty(twin)))


def test_eager_layers_inside_a_compiled_region_keep_their_kernels_from_the_compiler(monkeypatch):
    compiling = []
    for name in ("forward", "backward"):
        method = getattr(Passes, name)
        spy = lambda *args, method=method: compiling.append(torch.compiler.is_compiling()) or method(*args)  # noqa: E731
        monkeypatch.setattr(Passes, name, spy)
    x, w, radius, _, _, dy = harness.operands(harness.Case())
    levels, rings = encode(2, x.requires_grad_(), w, radius, None, None)

    def run():
        y = call._convolve_eagerly(x, w, None, levels, rings, ((1, 1), (1, 1), (1, 1), 1, "cpu"))
        return y, *torch.autograd.grad(y, x, dy)

    left_eager = torch.compiler.disable(run, recursive=False)
    assert_same(torch.compile(lambda: left_eager(), backend="eager")(), run(), 0)
    assert compiling and not any(compiling)


def test_autocast():
    model = small_model()[2]
    with torch.autocast("cpu", torch.bfloat16):
        found = step(model, images(2, 8), forward=compiled(model)[0])
    assert found[0].dtype == torch.bfloat16
    assert_same(found, step(oracle(model), images(2, 8)), harness.TOLERANCES[torch.bfloat16])


def test_transforms_inside_a_compiled_function():
    case = harness.Case(channels=32, filters=32, groups=32, kernel=7, padding=3, size=14)
    x, w, radius, *_ = harness.operands(case)

    def derivatives(convolve, x):
        def function(x):
            return convolve(x, w, radius, **case.options)

        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent
        return tangent, torch.func.vmap(torch.func.grad(lambda x: function(x).square().sum()))(x)

    assert_same(compiled(derivatives)[0](sdc_fast.conv2d, x), derivatives(sdc_fast.reference.conv2d, x))


@pytest.mark.parametrize(
    "case",
    [
        harness.Case(radius=(1, 0, 1), scale=True, layout="channels_last", stride=2),
        harness.Case(radius=1, bias=False, groups=2, per="sample", needs=(False, True, False)),
    ],
    ids=repr,
)
@pytest.mark.parametrize("backend", [pytest.param("masked", marks=pytest.mark.exhaustive), "cpu"])
def test_opcheck(case, backend):
    x, w, _, bias, _, dy = tensors = harness.operands(case)
    w, (levels, rings) = w.nan_to_num(), harness.encoded(tensors)
    others = (levels, rings.values, *ops.pack(backend, harness.problem_of(case), case.needs))
    torch.library.opcheck(torch.ops.sdc_fast.conv2d_backward.default, (dy, x, w, *others))
    for tensor, needed in zip((x, w, bias), case.needs, strict=True):
        if needed:
            tensor.requires_grad_()
    torch.library.opcheck(torch.ops.sdc_fast.conv2d.default, (x, w, bias, *others))


@pytest.mark.parametrize("inside", [True, False], ids=["after another operation", "on a leaf"])
def test_a_cpu_layer_inside_a_graph_runs_channels_last_as_inductors_own_do(inside, monkeypatch):
    seen, passes_for = [], ops.passes_for
    monkeypatch.setattr(ops, "passes_for", lambda *given: seen.append(given[1].channels_last) or passes_for(*given))
    model = nn.Sequential(nn.Tanh() if inside else nn.Identity(), sdc_fast.SDConv2d(3, 8, 3, backend="cpu"))
    found = step(model, images(), forward=compiled(model)[0])
    assert seen == [inside, inside]
    assert found[0].is_contiguous()
    assert_same(found, step(oracle(model), images()))
