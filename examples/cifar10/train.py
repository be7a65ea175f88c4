"""Trains one run, in one process or in each of torchrun's.

Every epoch reseeds from the run's seed and its own number, so a checkpoint needs no generator state to resume exactly.
"""

import contextlib
import dataclasses
import functools
import math
import platform
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from tqdm import tqdm

from examples.cifar10 import ExampleError, methods
from examples.cifar10.data import Data, Split, shuffled
from examples.cifar10.scoring import evaluate, recalibrate
from examples.cifar10.settings import Recipe, Variant, milestones
from examples.cifar10.step import GraphedStep, Step, eager_step
from examples.cifar10.store import Record, Study, damaged

TEST_INTERVAL = 50  # Epochs between tests. The result is always the last epoch's.
FIRST_LOSSES = 10
DISPLAY_INTERVAL = 50  # Steps between showing the loss, which waits for the device.


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def processes() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def study_settings(recipe: Recipe, data: Data, backend: str) -> Record:
    """Return all that runs must share to be compared, or raise if the batch does not fit the data and processes."""
    if recipe.batch_size > len(data.train.labels):
        raise ExampleError(f"--batch-size {recipe.batch_size} exceeds the {len(data.train.labels)} training images")
    if recipe.batch_size % processes():
        raise ExampleError(f"--batch-size {recipe.batch_size} does not divide among {processes()} processes")
    return {
        "experiment": "cifar10",
        "recipe": {**dataclasses.asdict(recipe), "decay_at": list(recipe.decay_at)},
        "data": data.copy,
        "backend": backend,
        "device": data.train.labels.device.type,
        "processes": processes(),
    }


def machine(device: torch.device) -> Record:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU"
    return {"device": name, "threads": torch.get_num_threads(), "torch": str(torch.__version__)}


def train_if_needed(study: Study, variant: Variant, seed: int, data: Data, graph: bool) -> None:
    """Train or resume the run, unless it is finished or another process has it."""
    with study.claim(variant.name, seed) if rank() == 0 else contextlib.nullcontext(False) as claimed:
        decision = [claimed]
        if dist.is_initialized():
            dist.broadcast_object_list(decision)
        if decision[0]:
            Run(study, variant, seed, data).finish(graph)


class Run:
    """A run as of its last checkpoint, or at its start."""

    def __init__(self, study: Study, variant: Variant, seed: int, data: Data) -> None:
        self.study, self.variant, self.seed, self.data = study, variant, seed, data
        self.name = study.result_path(variant.name, seed).stem
        self.recipe = recipe = Recipe(**study.settings["recipe"])
        self.device = data.train.labels.device
        self.epoch_steps = len(data.train.labels) // recipe.batch_size
        steps = recipe.epochs * self.epoch_steps

        torch.manual_seed(seed)
        self.model = methods.build(recipe, variant, data.classes, study.settings["backend"], self.device)
        self.optimizer = _optimizer(self.model.parameters(), recipe)
        self.decay = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, milestones(recipe.decay_at, steps))
        self.rates = methods.Rates(self.model, recipe, variant, steps)
        self.parts: dict[str, Any] = {
            "model": self.model,
            "optimizer": self.optimizer,
            "decay": self.decay,
            "rates": self.rates,
        }
        self.log: Record = {"first_losses": [], "epoch_losses": [], "tests": [], "seconds": 0.0, "cpu_seconds": 0.0}
        if saved := study.checkpoint(variant.name, seed):
            self.log = saved["log"]
            for name, part in self.parts.items():
                try:
                    part.load_state_dict(saved[name])
                except (LookupError, RuntimeError, TypeError, ValueError) as error:
                    fault = f"{name} is missing or is not this run's"
                    raise damaged(study.checkpoint_path(variant.name, seed), fault) from error
        self.graphed: Step | None = None

    def finish(self, graph: bool) -> None:
        """Train the remaining epochs, with the step as a CUDA graph if ``graph``, and save the result."""
        done, epochs = len(self.log["epoch_losses"]), self.recipe.epochs
        if graph and done < epochs:
            self.graphed = GraphedStep(self.model, Split(*(x[: self.recipe.batch_size] for x in self.data.train)))
        total, initial = epochs * self.epoch_steps, done * self.epoch_steps
        with tqdm(desc=self.name, total=total, initial=initial, unit="step", disable=rank() > 0, mininterval=1) as bar:
            for epoch in range(done + 1, epochs + 1):
                self._train_epoch(epoch, bar)
                if rank() == 0:
                    self._save_epoch(epoch)
        if rank() == 0:
            self._save_result()

    def _train_epoch(self, epoch: int, bar: tqdm) -> None:
        start, cpu_start = time.perf_counter(), time.process_time()
        data_seed, *seeds = np.random.SeedSequence([self.seed, epoch]).generate_state(1 + processes()).tolist()
        torch.manual_seed(seeds[rank()])
        # DDP regroups its sums after its first step. A new one each epoch rounds the same with and without a restart.
        model = nn.parallel.DistributedDataParallel(self.model) if dist.is_initialized() else self.model
        step = self.graphed or functools.partial(eager_step, model.train())
        share = slice(rank(), None, processes())
        losses = torch.empty(self.epoch_steps, device=self.device)
        padding = self.recipe.padding if self.recipe.augment else None
        batches = shuffled(self.data.train, self.recipe.batch_size, data_seed, padding)
        for index, (images, labels) in enumerate(batches):
            losses[index] = step(Split(images[share], labels[share]))
            self.optimizer.step()
            self.decay.step()
            self.rates.step()
            if index % DISPLAY_INTERVAL == 0:
                bar.set_postfix(epoch=epoch, loss=f"{losses[index].item():.3f}", refresh=False)
            bar.update()
        if dist.is_initialized():
            dist.all_reduce(losses.div_(processes()))
        mean = losses.mean().item()
        if not math.isfinite(mean):
            raise ExampleError(f"{self.name} diverged in epoch {epoch}: try a lower --learning-rate, and a new --out")
        self.log["first_losses"] = (self.log["first_losses"] + [round(x, 7) for x in losses.tolist()])[:FIRST_LOSSES]
        self.log["epoch_losses"].append(round(mean, 5))
        self.log["seconds"] = round(self.log["seconds"] + time.perf_counter() - start, 2)
        self.log["cpu_seconds"] = round(self.log["cpu_seconds"] + time.process_time() - cpu_start, 2)

    def _save_epoch(self, epoch: int) -> None:
        if epoch % TEST_INTERVAL == 0 or epoch == self.recipe.epochs:
            test = evaluate(self.model.eval(), self.data.test)
            self.log["tests"].append({"epoch": epoch, **test})
            tqdm.write(f"{self.name}: test accuracy {test['accuracy']:.2%} after epoch {epoch}")
        state = {name: part.state_dict() for name, part in self.parts.items()}
        self.study.save_checkpoint(self.variant.name, self.seed, {**state, "log": self.log})

    def _save_result(self) -> None:
        seen = Split(*(tensor[: len(self.data.test.labels)] for tensor in self.data.train))
        scores = {"test": self.log["tests"][-1], "train": evaluate(self.model.eval(), seen)}
        recalibrate(self.model, self.data.train, self.recipe.batch_size)
        scores["recalibrated"] = evaluate(self.model, self.data.test)
        run = {"variant": self.variant.name, "seed": self.seed}
        self.study.save_result({**run, **scores, **self.log, "machine": machine(self.device)})


def _optimizer(parameters: Iterable[nn.Parameter], recipe: Recipe) -> torch.optim.Optimizer:
    if recipe.optimizer == "adam":
        return torch.optim.Adam(parameters, recipe.learning_rate, weight_decay=recipe.weight_decay)
    return torch.optim.SGD(parameters, recipe.learning_rate, momentum=0.9, weight_decay=recipe.weight_decay)
