"""Graphs that leave Python: they must hold standard convolutions only."""

import copy

import onnxruntime
import pytest
import torch
from timm.layers import Conv2dSame, StdConv2d
from torch import nn
from torchvision.models import resnet18
from torchvision.models.feature_extraction import create_feature_extractor, get_graph_node_names

import sdc_fast
from tests.nn.models import Branched, assert_same, images, on_cpu_backends, oracle, small_model, step

DYNAMIC_BATCH = ({0: torch.export.Dim("batch")},)
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")


def deployed(backend="cpu"):
    return nn.Sequential(small_model(backend), sdc_fast.MixConv2d(4, (3, 1, 5), stride=2, backend=backend)).eval()


def accelerated():
    """Return a model with plain layers and subclasses, and its accelerated copy."""
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), StdConv2d(8, 8, 3), Branched(8, 8, 3)).eval()
    return plain, sdc_fast.accelerate(copy.deepcopy(plain))


@pytest.mark.parametrize("strict", [False, True])
def test_torch_export(strict):
    model = deployed()
    program = torch.export.export(model, (images(),), dynamic_shapes=DYNAMIC_BATCH, strict=strict)
    targets = [str(node.target) for node in program.graph.nodes if node.op == "call_function"]
    assert targets.count("aten.conv2d.default") == 4 + 3
    assert not any("sdc_fast" in target or "rand" in target for target in targets)
    assert not program.constants
    assert_same([program.module()(images(5))], [model(images(5))])


@pytest.mark.parametrize("strict", [False, True])
def test_torch_export_in_training_keeps_the_draw(strict):
    model = small_model()
    exported = torch.export.export(model, (images(),), dynamic_shapes=DYNAMIC_BATCH, strict=strict).module()
    assert "sdc_fast" not in str(exported.graph)
    wanted = step(oracle(model), images(3))
    assert_same(step(exported, images(3)), wanted)
    assert_same(step(model, images(3)), wanted)


def test_onnx_runs_in_onnxruntime():
    model = deployed()
    proto = torch.onnx.export(model, (images(),), dynamic_shapes=DYNAMIC_BATCH, verbose=False).model_proto
    assert {node.domain for node in proto.graph.node} == {""}
    assert [node.op_type for node in proto.graph.node].count("Conv") == 4 + 3
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
    (y,) = session.run(None, {session.get_inputs()[0].name: images(5).numpy()})
    assert_same([torch.from_numpy(y)], [model(images(5))])


def test_torchscript():
    model = deployed()
    wanted = model(images(3))
    traced = torch.jit.trace(model, images())
    with pytest.raises(RuntimeError, match="revert"):
        torch.jit.script(model)
    for module in (traced, torch.jit.script(sdc_fast.revert(model))):
        assert_same([module(images(3))], [wanted])


@on_cpu_backends
def test_a_feature_extractor_draws_in_training_only(backend):
    model = deployed(backend)
    scheduler = sdc_fast.RateScheduler(model, lambda step: 1 / (step + 1))
    extractor = create_feature_extractor(model, {"0.2": "dense", "1": "last"})
    assert torch.equal(extractor(images())["last"], model(images()))
    extractor.train()
    scheduler.step()
    found = step(model, images(), forward=lambda x: extractor(x)["last"])
    assert_same(found, step(oracle(model), images()))
    assert torch.equal(extractor.eval()(images())["last"], model.eval()(images()))


def test_fx_node_names_are_unchanged():
    with torch.device("meta"):
        model = resnet18()
    names = get_graph_node_names(model)
    assert get_graph_node_names(sdc_fast.convert(model)) == names


@pytest.mark.parametrize("strict", [False, True])
def test_an_accelerated_model_exports_as_the_plain_one(strict):
    programs = [torch.export.export(m, (images(),), dynamic_shapes=DYNAMIC_BATCH, strict=strict) for m in accelerated()]
    plain, ours = ([node.target for node in program.graph.nodes if node.op == "call_function"] for program in programs)
    assert ours == plain
    assert torch.equal(programs[0].module()(images(3)), programs[1].module()(images(3)))


@pytest.mark.parametrize("trace", [torch.fx.symbolic_trace, lambda m: torch.jit.trace(m, images())], ids=["fx", "jit"])
def test_an_accelerated_model_is_traced_as_the_plain_one(trace):
    for part in (slice(None), 0):
        plain, ours = (trace(model[part]) for model in accelerated())
        assert ours.code.count("conv") == plain.code.count("conv")
        assert_same([ours(images(3))], [plain(images(3))])


def test_an_accelerated_model_is_scripted():
    plain = nn.Sequential(nn.Conv2d(3, 8, 3), StdConv2d(8, 8, 3), Conv2dSame(8, 8, 3, stride=2))
    scripted = torch.jit.script(sdc_fast.accelerate(copy.deepcopy(plain)))
    assert torch.equal(scripted(images()), plain(images()))


@pytest.mark.parametrize("options", [{"padding": "same", "stride": 2}, {"padding": 1, "dilation": (2, 1)}], ids=str)
def test_a_mixed_layer_with_any_padding_is_exported_and_scripted(options):
    layer, x = sdc_fast.MixConv2d(4, (3, 5), **options), images(2, 4, (10, 9))
    for deployed in (torch.export.export(layer, (x,)).module(), torch.jit.script(layer), torch.jit.trace(layer, x)):
        assert_same([deployed(x)], [layer(x)])


def test_a_converted_subclass_stays_whole_in_an_fx_graph():
    model = sdc_fast.convert(nn.Sequential(StdConv2d(8, 8, 3)), 0.5)
    graph, x = torch.fx.symbolic_trace(model.eval()), images(2, 8)
    assert torch.equal(graph(x), model(x))
    assert_same(step(graph.train(), x), step(model.train(), x), 0)
    with pytest.raises(RuntimeError, match="trace its parent"):
        torch.fx.symbolic_trace(model[0])
