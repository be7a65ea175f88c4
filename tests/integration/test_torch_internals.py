"""What we rely on in torch beyond its public API. A failure here names what an upgrade has changed."""

import copy
import re
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from sdc_fast import _compat
from sdc_fast._compat import never_compiled
from tests import harness

ROOT = Path(__file__).parents[2]
X = torch.ones(2)


def in_backward(function):
    x = X.clone().requires_grad_()
    x.register_hook(function)
    x.sum().backward()


def in_batched_backward(function):
    x = X.clone().requires_grad_()
    y = x * 2
    y.register_hook(function)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)


def within(context):
    def run(function):
        with context():
            function(X)

    return run


PROBES = {
    "func transform": (lambda x: _compat.in_func_transform(), lambda function: torch.func.vmap(function)(X)),
    "dispatch mode": (lambda x: _compat.dispatch_modes() > 0, within(lambda: FlopCounterMode(display=False))),
    "jit trace": (lambda x: _compat.in_jit_trace(), lambda function: torch.jit.trace(function, X, check_trace=False)),
    "batched gradient": (_compat.is_batched_gradient, in_batched_backward),
    "forward mode": (lambda x: _compat.in_forward_mode(), within(forward_ad.dual_level)),
    "backward pass": (lambda x: _compat.in_backward_pass(), in_backward),
    "saved-tensor hooks": (
        lambda x: _compat.under_saved_tensor_hooks(),
        within(torch.autograd.graph.save_on_cpu),
    ),
    "pack hook": (lambda x: _compat.pack_hook() is not None, within(torch.autograd.graph.save_on_cpu)),
    "function mode": (lambda x: bool(_compat.function_modes()), within(lambda: torch.device("cpu"))),
    "autograd function": (
        lambda x: _compat.in_autograd_function(),
        lambda function: checkpoint(function, X.clone().requires_grad_(), use_reentrant=True),
    ),
    "autocast": (lambda x: _compat.any_autocast(), within(lambda: torch.autocast("cpu"))),
}


def test_this_torch_has_every_name():
    assert not _compat.MISSING


def test_without_a_name_the_package_imports_and_runs_plain_operations():
    script = """
import torch
del torch._C._dynamo.guards.TensorGuards
import sdc_fast
x, w, radius = torch.ones(32, 5, 5), torch.ones(2, 32, 5, 5, requires_grad=True), torch.tensor([1, 0])
sdc_fast.conv2d(x, w, radius).sum().backward()
assert w.grad.sum() == 320
sdc_fast.SDConv2d(32, 2, 3)(x).sum().backward()
sdc_fast.conv2d(x, w, radius, backend="cpu")
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert "backend='cpu' cannot run on this version of torch, which lacks torch._C._dynamo.guards" in done.stderr


def test_no_other_file_names_a_private_part_of_torch():
    private = re.compile(r"\b(torch|forward_ad|checkpoint)(\.\w+)*\._[A-Za-z]|^from torch\S* import .*\b_[a-z]", re.M)
    assert private.search(Path(_compat.__file__).read_text())
    sources = [path for path in (ROOT / "sdc_fast").rglob("*.py") if path.name != "_compat.py"]
    assert not [path.name for path in sources if private.search(path.read_text())]


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x[:1],
        lambda x: x.mT.contiguous().mT,
        lambda x: x[:, :1].expand(2, 3),
        lambda x: x.double(),
        lambda x: x.to("meta"),
        lambda x: x.clone().requires_grad_(),
        lambda x: x._neg_view(),
        lambda x: torch._efficientzerotensor(x.shape),
        lambda x: nn.Parameter(x, requires_grad=False),
    ],
)
def test_a_matcher_tells_kinds_of_tensor_apart(change):
    x = torch.ones(2, 3)
    matches = _compat.matcher(X, x)
    assert matches(X.clone(), torch.zeros(2, 3))
    assert not matches(X, change(x))


def test_a_matcher_keeps_no_tensor_alive():
    x = torch.ones(2)
    matches, reference = _compat.matcher(x), weakref.ref(x)
    del x
    assert reference() is None
    assert matches(X)


@pytest.mark.parametrize("index", range(3), ids=["determinism", "cuDNN", "benchmark"])
def test_the_flags_are_those_of_the_public_settings(index, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    deterministic, enabled, benchmark = wanted = tuple(each == index for each in range(3))
    with torch.backends.cudnn.flags(enabled, benchmark, deterministic=deterministic), harness.precision(enabled):
        assert _compat.gpu_flags() == (*wanted, enabled, False)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("name", PROBES)
def test_a_probe_is_true_in_its_mode_only(name):
    (probe, enter), seen = PROBES[name], []

    def look(x):
        seen.append(probe(x))
        return x + 0

    look(X)
    enter(look)
    look(X)
    assert seen == [False, True, False]


def test_the_export_flag_tells_export_from_compilation():
    class Probe(nn.Module):
        def forward(self, x):
            return x * _compat.is_exporting()

    assert not torch.compile(Probe(), backend="eager", fullgraph=True)(X).any()
    for strict in (False, True):
        assert torch.export.export(Probe(), (X,), strict=strict).module()(X).all()


def test_a_frame_strategy_keeps_the_compiler_out_of_callees():
    def callee(x):
        return x * torch.compiler.is_compiling()

    def run(decorate):
        def caller(x):
            return callee(x)

        decorate(caller)
        outer = torch.compiler.disable(lambda x: caller(x), recursive=False)
        return torch.compile(lambda x: outer(x), backend="eager")(X)

    assert run(lambda function: function).all()
    torch.compiler.reset()
    assert not run(never_compiled).any()


def test_the_memory_budget_is_one_by_default():
    assert _compat.activation_memory_budget() == 1
    assert _compat.region_memory_budget() is None and not _compat.recomputes_aggressively()


def test_no_grad_and_inference_mode_are_not_taken_for_an_autograd_function():
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            assert not _compat.in_autograd_function()


def test_nodes_are_numbered_in_order_and_the_running_one_is_known():
    number, seen = _compat.next_node_number(), []
    y = X.clone().requires_grad_().sum()
    y.grad_fn.register_prehook(lambda gradients: seen.append(_compat.running_node()._sequence_nr()))
    y.backward()
    assert seen == [number] and _compat.next_node_number() == number + 1


def test_a_checkpoints_hooks_name_its_module_in_both_passes():
    seen, x = [], X.clone().requires_grad_()
    checkpoint(
        lambda x: seen.append(_compat.pack_hook().__module__) or x.sin(), x, use_reentrant=False
    ).sum().backward()
    assert seen == ["torch.utils.checkpoint"] * 2


def test_dispatch_modes_can_be_left_for_a_while():
    with FlopCounterMode(display=False), _compat.without_dispatch_modes():
        assert _compat.dispatch_modes() == 0


def test_conv2d_pads_and_convolves_through_these_names():
    layer, x = nn.Conv2d(2, 2, (2, 5), padding="same", padding_mode="replicate"), torch.randn(1, 2, 6, 6)
    assert layer._reversed_padding_repeated_twice == [2, 2, 0, 1]
    assert torch.equal(layer._conv_forward(x, layer.weight, layer.bias), layer(x))


def test_moving_and_loading_go_through_these_methods():
    seen = []

    class Child(nn.Linear):
        def _apply(self, fn, recurse=True):
            seen.append("apply")
            return super()._apply(fn, recurse)

        def _load_from_state_dict(self, *args):
            seen.append("load")
            super()._load_from_state_dict(*args)

    model = nn.Sequential(Child(1, 1))
    model.half().to_empty(device="cpu").load_state_dict(model.state_dict())
    assert seen == ["apply", "apply", "load"]


def test_fx_reads_the_module_name_from_the_instance():
    class Layer(nn.Module):
        pass

    layer = Layer()
    assert not torch.fx.Tracer().is_leaf_module(layer, "layer")
    layer.__module__ = nn.Conv2d.__module__
    assert torch.fx.Tracer().is_leaf_module(layer, "layer")


def test_a_parametrized_class_holds_the_properties_and_is_shared_by_copies():
    layer = nn.utils.parametrizations.weight_norm(nn.Conv2d(2, 2, 3))
    assert type(layer).__bases__ == (nn.Conv2d,)
    assert isinstance(vars(type(layer))["weight"], property)
    assert type(copy.deepcopy(layer)) is type(layer)


def test_assigning_data_moves_a_saved_tensor_without_a_new_version():
    x, factor = X.clone().requires_grad_(), torch.full((2,), 3.0)
    y, memory = (x * factor).sum(), factor.data
    factor.data = factor.clone()
    memory.zero_()
    y.backward()
    assert x.grad.tolist() == [3, 3]


def test_importing_and_training_load_no_compiler():
    """These take most of a second each. What is left of the import is our own small modules."""
    script = """
import sys, torch
before = set(sys.modules)
import sdc_fast
assert not {name for name in set(sys.modules) - before if not name.startswith("sdc_fast")} - sys.stdlib_module_names
sdc_fast.SDConv2d(8, 8, 3)(torch.ones(1, 8, 5, 5)).sum().backward()
assert not {"torch._dynamo", "torch._inductor", "sympy", "triton"} & (set(sys.modules) - before)
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_the_view_of_a_temporary_shares_its_memory_and_is_a_tensor_of_its_own_to_autograd():
    x = torch.ones(6, requires_grad=True)
    temporary = 2 * x
    y = _compat.view_of_temporary(temporary, (2, 3))
    assert y.data_ptr() == temporary.data_ptr() and not _compat.is_view(y)
    assert torch.autograd.grad(y.mul_(3).sum(), x)[0].tolist() == [6] * 6
