import onnxruntime
import pytest
import torch
from timm.models.resnet import BasicBlock, ResNet

import sdc_fast
from examples import finetune
from examples.cifar10 import data, datasets
from examples.cifar10.store import Study


def narrow_resnet18(name=finetune.MODEL, pretrained=True, num_classes=2):
    return ResNet(BasicBlock, (2,) * 4, num_classes, channels=(16,) * 4, zero_init_last=False)


@pytest.fixture
def options(images, tmp_path, monkeypatch):
    monkeypatch.setattr(finetune.timm, "create_model", narrow_resnet18)
    monkeypatch.setattr(finetune, "BATCH_SIZE", 6)
    return [f"--data={images}", "--device=cpu", "--train-size=24", "--test-size=8", f"--out={tmp_path}", "--rate=0.5"]


@pytest.mark.parametrize(("plan", "rates"), [("none", []), ("constant", [0.2] * 16), ("ramped", [0.05] * 8)])
def test_plans_choose_their_layers_and_rates(plan, rates):
    model = narrow_resnet18()
    for scheduler in finetune.regularise(model, plan, 0.2, steps=4):
        scheduler.step()
    assert [layer.current_rate for layer in model.modules() if isinstance(layer, sdc_fast.SDConv2d)] == rates


def test_the_comparison_scores_each_plan_before_and_after_recalibration(options, tmp_path):
    finetune.main([*options, "--compare=1"])
    results = Study.open(tmp_path).results()
    assert [result["variant"] for result in results] == ["constant", "none", "ramped"]
    assert len({result[key]["loss"] for result in results for key in ("test", "recalibrated")}) == 6


def test_the_tuned_model_is_plain_and_has_the_statistics_of_evaluation(options, images):
    loaded = datasets.load(images, None, None, torch.device("cpu"))
    model, _ = finetune.finetune("constant", 0, 0.5, 1, loaded)
    assert not any(isinstance(layer, sdc_fast.SDConv2d) or layer.training for layer in model.modules())
    variance = model.layer1[0].bn1.running_var.clone()
    torch.optim.swa_utils.update_bn((finetune.prepare(x) for x, _ in data.shuffled(loaded.train, 6, 0)), model)
    torch.testing.assert_close(variance, model.layer1[0].bn1.running_var)


@pytest.mark.exhaustive
def test_the_exported_model_has_the_recorded_loss(options, images, tmp_path):
    finetune.main(options)
    test = datasets.load(images, None, None, torch.device("cpu")).test
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {session.get_inputs()[0].name: finetune.prepare(test.images).contiguous().numpy()})
    loss = torch.nn.functional.cross_entropy(torch.from_numpy(logits), test.labels)
    assert loss.item() == pytest.approx(Study.open(tmp_path).results()[0]["recalibrated"]["loss"], abs=1e-4)
