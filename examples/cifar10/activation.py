"""Measures, on trained networks, other ways to evaluate than the plain one of the paper's Eq. 3."""

import functools

import torch
from torch import Tensor
from tqdm import tqdm

import sdc_fast
from examples.cifar10 import ExampleError
from examples.cifar10.data import Data, Split
from examples.cifar10.model import ResNet
from examples.cifar10.scoring import evaluate, recalibrate
from examples.cifar10.settings import DRAWS, EVALUATIONS, VARIANTS
from examples.cifar10.store import Record, Study
from examples.cifar10.train import Run


def predict_expected(model: ResNet, x: Tensor, method: str) -> Tensor:
    """Evaluate with the BatchNorm and ReLU after each structured layer averaged over that layer's draw."""
    blocks = model.residual_blocks()
    following = [*(block.activation1 for block in blocks[1:]), model.activation]
    x = model.stem(x)
    active = blocks[0].activation1(x)
    for block, after in zip(blocks, following, strict=True):
        shortcut = block.shortcut(x, active)
        if isinstance(block.conv1, sdc_fast.SDConv2d) and isinstance(block.conv2, sdc_fast.SDConv2d):
            hidden = sdc_fast.expected_activation(block.conv1, active, block.activation2, method=method)
            joined = functools.partial(_after_sum, after, shortcut)
            active = sdc_fast.expected_activation(block.conv2, hidden, joined, method=method)
            x = block.conv2(hidden) + shortcut  # The sum is linear in the weight, so this is its exact mean.
        else:
            x = block(x)
            active = after(x)
    return model.head(active)


def _after_sum(activation: torch.nn.Module, shortcut: Tensor, y: Tensor) -> Tensor:
    return activation(y + shortcut)


def predict_sampled(model: ResNet, x: Tensor) -> Tensor:
    with sdc_fast.sampling(model):
        return torch.stack([model(x).log_softmax(1) for _ in range(DRAWS)]).logsumexp(0)


def measure(run: Run, test: Split) -> Record:
    model = run.model.eval()
    torch.manual_seed(run.seed)
    scores = {"plain": evaluate(model, test)}
    for method in ("moments",) if run.variant.per == "connection" else ("exact", "moments"):
        scores[method] = evaluate(functools.partial(predict_expected, model, method=method), test)
    scores["sampled"] = evaluate(functools.partial(predict_sampled, model), test)
    recalibrate(model, run.data.train, run.recipe.batch_size)
    return {**scores, "recalibrated": evaluate(model, test), "images": len(test.labels)}


def measurable(study: Study) -> list[Record]:
    """Return the finished runs of Structured DropConnect alone. A cooled one ends at rate 0, and draws nothing."""
    names = {name for name, variant in VARIANTS.items() if variant.method == "sdc" and variant.schedule != "cooled"}
    results = [result for result in study.results() if result["variant"] in names]
    if not results:
        raise ExampleError(f"{study.folder} holds no finished run of --method sdc that is not cooled")
    return results


def measure_study(study: Study, results: list[Record], data: Data, images: int | None) -> None:
    """Add the scores to each of the results."""
    device = data.test.labels.device
    fault = f"{study.folder} was trained on other data or another device"
    study.require({**study.settings, "data": data.copy, "device": device.type}, fault, "check --data and --device")
    test = Split(*(tensor[:images] for tensor in data.test))
    for result in tqdm(results, "Evaluating", unit="network"):
        if result.get("activation", {}).get("images") == len(test.labels):
            continue
        run = Run(study, VARIANTS[result["variant"]], result["seed"], data)
        if run.log["epoch_losses"] != result["epoch_losses"]:
            raise ExampleError(f"{study.folder} lacks the last checkpoint of {run.name}")
        scores = measure(run, test)
        study.save_result({**result, "activation": scores})
        shown = (f"{way} {scores[way]['accuracy']:.2%}" for way in EVALUATIONS if way in scores)
        tqdm.write(f"{run.name}: {', '.join(shown)}")
