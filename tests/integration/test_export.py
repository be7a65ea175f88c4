"""Graphs that leave Python: they must hold standard convolutions only."""

import onnxruntime
import pytest
import torch
from torch import nn
from torchvision.models import resnet18
from torchvision.models.feature_extraction import create_feature_extractor, get_graph_node_names

import sdc_fast
from tests.nn.models import assert_same, images, on_cpu_backends, oracle, small_model, step

DYNAMIC_BATCH = ({0: torch.export.Dim("batch")},)
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")


def deployed(backend="cpu"):
    return nn.Sequential(small_model(backend), sdc_fast.MixConv2d(4, (3, 1, 5), stride=2, backend=backend)).eval()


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
