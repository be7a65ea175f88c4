"""What we rely on in torch beyond its public API. A failure here names what an upgrade has changed."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from sdc_fast._core.modes import never_compiled
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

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
    "_are_functorch_transforms_active": (
        lambda x: torch._C._are_functorch_transforms_active(),
        lambda function: torch.func.vmap(function)(X),
    ),
    "_len_torch_dispatch_stack": (
        lambda x: torch._C._len_torch_dispatch_stack() > 0,
        within(lambda: FlopCounterMode(display=False)),
    ),
    "_is_tracing": (lambda x: torch._C._is_tracing(), lambda function: torch.jit.trace(function, X, check_trace=False)),
    "is_legacy_batchedtensor": (lambda x: torch._C._functorch.is_legacy_batchedtensor(x), in_batched_backward),
    "_current_level": (lambda x: forward_ad._current_level >= 0, within(forward_ad.dual_level)),
    "_current_graph_task_id": (lambda x: torch._C._current_graph_task_id() >= 0, in_backward),
}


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
            return x * torch.compiler._is_exporting_flag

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
    assert torch._functorch.config.activation_memory_budget == 1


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
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)
