"""Fine-tune a pretrained ResNet-18 with Structured DropConnect, recalibrate its BatchNorm, and export it to ONNX."""

import argparse
import functools
import itertools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn
from torchvision.transforms.functional import normalize
from tqdm import tqdm

import sdc_fast
from examples.cifar10 import ExampleError, cli
from examples.cifar10.data import Data, shuffled
from examples.cifar10.datasets import load
from examples.cifar10.scoring import evaluate
from examples.cifar10.settings import PLANS
from examples.cifar10.store import Record, Study
from examples.cifar10.train import machine

MODEL = "resnet18.a1_in1k"
RESOLUTION = 64
BATCH_SIZE = 32
LEARNING_RATES = {"body": 2e-3, "head": 2e-2}  # The new classifier has few steps in which to catch up.
RECALIBRATION_BATCHES = 16


def prepare(images: Tensor) -> Tensor:
    x = normalize(images.permute(0, 3, 1, 2) / 255, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
    return F.interpolate(x, RESOLUTION, mode="bilinear")


def regularise(model: nn.Module, plan: str, rate: float, steps: int) -> list[Any]:
    """Convert the model, which leaves its evaluation as it was, and return the schedulers to step."""
    if plan == "constant":
        sdc_fast.convert(model, rate)
    if plan == "ramped":
        sdc_fast.convert(model, rate, include=["layer[34].*.conv?"])
        return [sdc_fast.RateScheduler(model, sdc_fast.schedules.linear(steps))]
    return []


def finetune(plan: str, seed: int, rate: float, epochs: int, data: Data) -> tuple[nn.Module, Record]:
    """Return the tuned, recalibrated model, with plain convolutions again, and its scores."""
    start, device = time.perf_counter(), data.train.labels.device
    torch.manual_seed(seed)
    model = timm.create_model(MODEL, pretrained=True, num_classes=data.classes).eval()
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    steps = epochs * (len(data.train.labels) // BATCH_SIZE)

    probe = prepare(data.test.images[:8])
    with torch.no_grad():
        pretrained = model(probe)
        schedulers = regularise(model, plan, rate, steps)
        torch.testing.assert_close(model(probe), pretrained)

    body = [parameter for name, parameter in model.named_parameters() if not name.startswith("fc.")]
    optimizer = torch.optim.AdamW(
        [{"params": body}, {"params": list(model.get_submodule("fc").parameters())}], fused=True
    )
    schedulers.append(torch.optim.lr_scheduler.OneCycleLR(optimizer, list(LEARNING_RATES.values()), steps))
    batches = (batch for epoch in range(epochs) for batch in shuffled(data.train, BATCH_SIZE, seed * epochs + epoch))
    model.train()
    for images, labels in tqdm(batches, f"{plan}-seed{seed}", steps, unit="step", mininterval=1):
        optimizer.zero_grad()
        F.cross_entropy(model(prepare(images)), labels).backward()
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
    tuned = evaluate(model.eval(), data.test, prepare)

    # BatchNorm's statistics hold the variance of the draw, which evaluation does not have.
    calibration = itertools.islice(shuffled(data.train, BATCH_SIZE, seed), RECALIBRATION_BATCHES)
    with sdc_fast.sampling(model, False):
        update_bn((prepare(batch.images) for batch in calibration), model)
    sdc_fast.revert(model)
    recalibrated = evaluate(model, data.test, prepare)

    print(f"{plan}-seed{seed}: test accuracy {tuned['accuracy']:.2%}, {recalibrated['accuracy']:.2%} after update_bn")
    scores = {"test": tuned, "recalibrated": recalibrated, "seconds": round(time.perf_counter() - start, 2)}
    return model, {"variant": plan, "seed": seed, **scores, "machine": machine(device)}


def export(model: nn.Module, path: Path) -> None:
    """Write a model that needs neither this package nor PyTorch. It takes batches as `prepare` makes them."""
    example = (torch.zeros(2, 3, RESOLUTION, RESOLUTION),)
    torch.onnx.export(model.cpu(), example, path, dynamic_shapes=({0: "batch"},), external_data=False, verbose=False)
    print(f"Wrote {path}")


def _run(options: argparse.Namespace) -> None:
    if not 0 <= options.rate < 1:
        raise ExampleError(f"--rate must be at least 0 and below 1, got {options.rate}")
    device = cli.choose_device(options.device)
    data = load(options.data, options.train_size, options.test_size, device)
    recipe = {"model": MODEL, "resolution": RESOLUTION, "batch_size": BATCH_SIZE, "learning_rate": LEARNING_RATES}
    settings = {"recipe": {**recipe, "epochs": options.epochs, "rate": options.rate}, "data": data.copy}
    study = Study.join(options.out, {"experiment": "finetune", **settings, "device": device.type})
    if options.compare is None:
        model, result = finetune("ramped", 0, options.rate, options.epochs, data)
        study.save_result(result)
        export(model, options.out / "model.onnx")
        return
    for seed, plan in itertools.product(range(options.compare), PLANS):
        with study.claim(plan, seed) as claimed:
            if claimed:
                study.save_result(finetune(plan, seed, options.rate, options.epochs, data)[1])


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m examples.finetune", description=__doc__)
    cli.add_data_options(parser)
    add, count = functools.partial(cli.add, parser), cli.at_least(1)
    compare = f"score the plans {', '.join(PLANS)} with this many seeds, and export nothing"
    add("--compare", compare, "tune with ramped, and export", type=count, metavar="SEEDS")
    add("--rate", "the final probability that a filter is cut down", type=float, default=0.1, metavar="X")
    add("--epochs", "passes over the training images", type=count, default=1, metavar="N")
    add("--train-size", "how many training images to take", type=cli.at_least(BATCH_SIZE), default=3200, metavar="N")
    add("--test-size", "how many test images to take", type=count, default=1000, metavar="N")
    add("--out", "the folder for results and model.onnx", type=Path, default=Path("runs/finetune"), metavar="FOLDER")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    cli.run(_run, make_parser().parse_args(arguments))


if __name__ == "__main__":
    main()
