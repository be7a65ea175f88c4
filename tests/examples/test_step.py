"""A graphed run must be the eager one. Without a GPU, a recording of the step's operators stands in for the graph."""

import itertools
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from examples.cifar10 import step
from examples.cifar10.data import Data, Split
from examples.cifar10.settings import METHODS, Recipe, Variant
from examples.cifar10.store import Study
from sdc_fast.nn import state
from tests import harness

pytest.importorskip("tqdm")
from examples.cifar10 import train

aten = torch.ops.aten
CPU = torch.device("cpu")


class Recording(TorchDispatchMode):
    """Keeps what a CUDA graph keeps: the operators, their tensors' addresses and their other arguments' values."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator not in (aten._local_scalar_dense.default, aten.nonzero.default), "waits for the device"
        assert operator != aten.lift_fresh.default, "copies from the host"
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            self.calls.append((operator, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result))))
        return result

    def replay(self):
        for operator, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def record(function):
    function()
    with mock.patch.object(state, "is_capturing", lambda device: True), Recording() as recording:
        result = function()
    return recording.replay, result


def noise(device):
    """Three batches of 8, and 2 images left over."""
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (26, 32, 32, 3), dtype=torch.uint8, generator=generator)
    split = Split(images.to(device), (torch.arange(26) % 2).to(device))
    return Data(split, split, 2, {"source": "noise", "train": 26, "test": 26, "sha256": ""})


def outcome(folder, variant, device, backend, graph, **changes):
    """Train for 21 steps, with a stop after 9. The cooled schedule gives the last step rate 0."""
    data = noise(device)
    recipe = Recipe(depth=8, epochs=7, batch_size=8, rate=0.4, **changes)
    study = Study.join(folder, train.study_settings(recipe, data, backend))
    first = train.Run(study, variant, 0, data)

    def stop_after_three_epochs(epoch, bar):
        if epoch > 3:
            raise KeyboardInterrupt
        train.Run._train_epoch(first, epoch, bar)

    first._train_epoch = stop_after_three_epochs
    with pytest.raises(KeyboardInterrupt):
        first.finish(graph)
    second = train.Run(study, variant, 0, data)
    second.finish(graph)
    assert (first.graphed is not None) == (second.graphed is not None) == graph
    result = study.result(variant.name, 0)
    scores = {key: result[key] for key in ("first_losses", "epoch_losses", "test", "recalibrated")}
    return {**scores, **study.checkpoint(variant.name, 0)["model"]}


@pytest.mark.parametrize(("method", "optimizer"), [*itertools.product(METHODS, ["sgd"]), ("sdc", "adam")])
def test_a_recorded_step_trains_and_resumes_as_the_eager_one(tmp_path, monkeypatch, method, optimizer):
    monkeypatch.setattr(step, "capture", record)
    monkeypatch.setattr(state, "_replays_graphs", lambda device: True)
    variant = Variant(method, schedule="cooled")
    eager, graphed = (
        outcome(tmp_path / str(graph), variant, CPU, "masked", graph, width=2, optimizer=optimizer)
        for graph in (False, True)
    )
    torch.testing.assert_close(graphed, eager, rtol=0, atol=0)


def test_the_graph_refuses_a_short_batch(monkeypatch):
    monkeypatch.setattr(step, "capture", record)
    model, split = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, 2)), noise(CPU).train
    with pytest.raises(ValueError, match=r"captured for shape \(26, 32, 32, 3\), got \(1, "):
        step.GraphedStep(model, split)(Split(split.images[:1], split.labels[:1]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("method", "backend", "optimizer"),
    [
        ("none", "auto", "sgd"),
        ("sdc", "auto", "sgd"),
        ("sdc", "masked", "adam"),
        *((method, "masked", "sgd") for method in METHODS),
    ],
)
def test_a_cuda_graph_trains_and_resumes_as_the_eager_step(tmp_path, monkeypatch, method, backend, optimizer):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    # A low learning rate keeps rounding from growing, should a library pick another kernel during the capture.
    recipe = {"optimizer": optimizer, "learning_rate": 1e-2 if optimizer == "sgd" else 1e-5}
    variant, device = Variant(method, schedule="cooled"), torch.device("cuda")
    with harness.precision(tf32=False):
        eager, graphed = (
            outcome(tmp_path / str(graph), variant, device, backend, graph, **recipe) for graph in (False, True)
        )
    torch.testing.assert_close(graphed, eager, rtol=1e-3, atol=1e-4)
