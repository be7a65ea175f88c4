import dataclasses
import itertools

import pytest
import timm
import torch
import torchvision
from timm.layers import MixedConv2d
from torch import nn

from benchmarks.cases import models, workloads
from benchmarks.cases.suites import is_essential, plan
from benchmarks.cases.workloads import ROWS, Layer
from benchmarks.options import MODES, SIZES
from examples.cifar10.model import ResNet


def layers_of(model, size):
    found = set()

    def note(layer, args):
        parts = list(layer.values()) if isinstance(layer, MixedConv2d) else [layer]
        sizes = tuple(part.kernel_size[0] for part in parts)
        filters, groups = (sum(getattr(part, name) for part in parts) for name in ("out_channels", "groups"))
        kernel, first = sizes if len(sizes) > 1 else sizes[0], parts[0]
        found.add(
            Layer(args[0].shape[1], filters, args[0].shape[2], kernel, first.stride[0], groups, first.bias is not None)
        )

    for layer in model.modules():
        if isinstance(layer, (nn.Conv2d, MixedConv2d)):
            layer.register_forward_pre_hook(note)
    with torch.no_grad():
        model.eval()(torch.empty(1, 3, size, size))
    return found


@pytest.mark.parametrize(
    ("make", "size", "shapes"),
    [
        (lambda: ResNet(32, 16, 10), 32, workloads.RESNET32),
        (torchvision.models.resnet50, 224, (*workloads.RESNET50, workloads.RESNET50_STRIDED)),
        (torchvision.models.efficientnet_b0, 224, workloads.EFFICIENTNET_B0),
        (torchvision.models.convnext_tiny, 224, workloads.CONVNEXT_T),
        (lambda: timm.create_model("mixnet_m"), 224, workloads.MIXNET_M),
        (lambda: torchvision.models.inception_v3(init_weights=False), 299, [workloads.INCEPTION_V3_5X5]),
        (torchvision.models.alexnet, 224, [workloads.ALEXNET_5X5]),
        (lambda: models.build(workloads.ACCELERATED_MODELS[3]), 224, workloads.REPLKNET_31B),
    ],
    ids=["resnet32", "resnet50", "efficientnet", "convnext", "mixnet", "inception", "alexnet", "replknet"],
)
def test_shapes_are_the_real_networks(make, size, shapes):
    with torch.device("meta"):
        real = layers_of(make(), size)
    assert {dataclasses.replace(shape, batches=Layer.batches) for shape in shapes} <= real


@pytest.mark.parametrize("gpu", [False, True])
def test_full_run_has_every_shape_and_study(gpu):
    cases = plan("full", gpu, 2)
    for name, row in ROWS.items():
        assert {case.shape for case in cases if case.row == name} == set(row.shapes)
    assert {case.row for case in cases} - set(ROWS) == {"rate", "kernel", "memory"} | (set() if gpu else {"threads"})
    assert {case.mode for case in cases} == (set(MODES) if gpu else {"eager"})


def test_gpu_run_begins_with_every_rows_first_shape_eager_and_captured_in_three_precisions():
    cases = plan("gpu", True, 8)
    first = [case for case in cases if is_essential(case)]
    assert cases[: len(first)] == first
    assert sorted((case.row, case.mode, case.precision.removeprefix("autocast-")) for case in first) == sorted(
        itertools.product(ROWS, ("eager", "graph"), ("bfloat16", "tf32", "float32"))
    )
    assert all(case.shape == ROWS[case.row].shapes[0] for case in first)


def test_replknet_has_the_papers_size():
    with torch.device("meta"):
        model = models.build(workloads.ACCELERATED_MODELS[3])
    assert sum(parameter.numel() for parameter in model.parameters()) == pytest.approx(79e6, rel=0.02)


@pytest.mark.parametrize("size", SIZES)
def test_unknown_row_is_named(size):
    with pytest.raises(ValueError, match=r"has the rows .*; got resnet18"):
        plan(size, False, 2, rows=["resnet18"])
