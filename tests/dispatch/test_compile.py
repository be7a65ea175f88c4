"""What `torch.compile` learns from the tuner while it traces."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

import sdc_fast
from sdc_fast._dispatch import autotune

OURS, TORCHS = "sdc_fast.conv2d.default", "aten.convolution.default"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def compiled(layer, **options):
    """Return the compiled layer, and a list that gains the convolution in each of its forward graphs."""
    found = []

    def record(graph, inputs):
        found.extend(str(node.target) for node in graph.graph.nodes if str(node.target) in (OURS, TORCHS))
        return make_boxed_func(graph.forward)

    return torch.compile(layer, backend=aot_autograd(fw_compiler=record), fullgraph=True, **options), found


@pytest.mark.parametrize(
    ("ours", "operator"),
    [((20, 50), OURS), ((20, 300), TORCHS), ((20, 101), TORCHS)],
    ids=["ours wins", "cuDNN wins", "ours wins only in host time"],
)
def test_the_compiler_gets_the_mask_to_fuse_unless_our_kernels_are_faster(gpu, ours, operator):
    gpu.add("masked", shared=(300, 100))
    gpu.add("triton", tile=ours)
    layer, x = sdc_fast.SDConv2d(4, 8, 3), torch.ones(2, 4, 6, 6, requires_grad=True)
    forward, found = compiled(layer)
    forward(x).sum().backward()
    assert found == [operator]
    assert [name for _, name in gpu.served] == ["triton.tile"] * (3 if operator == OURS else 0)
    timings = gpu.timings
    layer(x)
    assert gpu.timings == timings, "eager calls share the trace's search"


def test_dynamic_sizes_tune_only_the_traced_call_and_tie_the_graph_to_no_size(gpu, monkeypatch):
    monkeypatch.setattr(autotune, "BUDGET_SECONDS", 0)
    triton = gpu.add("triton", special=(20, 30), general=(20, 60))
    forward, found = compiled(sdc_fast.SDConv2d(4, 8, 3), dynamic=True)
    for shape in ((3, 4, 6, 7), (5, 4, 9, 11)):
        forward(torch.ones(shape, requires_grad=True)).sum().backward()
    assert found == [OURS]
    assert {program[-1] for program in triton.compiled} == {(3, 4, 6, 7), None}
    assert [name for _, name in gpu.served] == ["triton.special"] * 3 + ["triton.general"] * 3


def test_a_wrong_kernel_is_caught_under_the_compiler_too(gpu):
    gpu.add("triton", tile=(20, 30)).spoilers["tile"] = lambda which, result, radii: result + 1
    x = torch.ones(2, 4, 6, 6)
    forward, found = compiled(sdc_fast.SDConv2d(4, 8, 3))
    with pytest.warns(RuntimeWarning, match=r"triton \(tile\)"):
        forward(x)
    assert found == [TORCHS]
    with pytest.raises(RuntimeError, match="is wrong"):
        compiled(sdc_fast.SDConv2d(4, 8, 3, backend="triton"))[0](x)
    assert not gpu.served
