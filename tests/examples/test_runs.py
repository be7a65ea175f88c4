import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from examples.cifar10 import data, datasets, methods, scoring, store, train
from examples.cifar10.__main__ import main
from examples.cifar10.model import ResNet
from examples.cifar10.store import Study

RUN = "sdc-linear-filter-seed0"


def outcome(folder):
    """A folder's one result, less its times, and that run's weights."""
    study = Study.open(folder)
    (result,) = study.results()
    assert result.pop("seconds") >= 0 <= result.pop("cpu_seconds")
    return result, {key: value.tolist() for key, value in study.checkpoint(result["variant"], 0)["model"].items()}


def test_a_run_learns_and_records_it(command):
    folder = command("train", "--epochs=20", "--rate=0.1", "--width=4")
    result, _ = outcome(folder)
    assert result["test"]["accuracy"] == result["train"]["accuracy"] == 1
    assert result["epoch_losses"][0] == pytest.approx(sum(result["first_losses"][:2]) / 2, abs=1e-5)
    assert (len(result["first_losses"]), len(result["epoch_losses"])) == (10, 20)
    assert Study.open(folder).checkpoint("sdc-linear-filter", 0)["optimizer"]["param_groups"][0]["lr"] == pytest.approx(
        1e-4
    )


@pytest.mark.parametrize("method", ["sdc", "literal"])
def test_our_kernels_give_the_masked_losses(command, method):
    options = f"--method={method}", "--schedule=constant"
    ours, masked = (outcome(command("train", *options, f"--backend={b}", out=b))[0] for b in ("cpu", "masked"))
    assert ours["first_losses"] == pytest.approx(masked["first_losses"], rel=1e-4)


@pytest.mark.parametrize("method", ["none", "sdc", "literal"])
def test_the_backend_reaches_every_3x3_layer_of_the_blocks(command, monkeypatch, method):
    models, build = [], methods.build
    monkeypatch.setattr(methods, "build", lambda *arguments: models.append(build(*arguments)) or models[-1])
    command("train", f"--method={method}", "--backend=masked")
    assert [conv.backend for block in models[0].blocks for conv in (block.conv1, block.conv2)] == ["masked"] * 6


def test_the_cooled_recipe_leaves_the_papers_in_the_last_twentieth(command):
    options = "--epochs=20", "--batch-size=24"
    linear, cooled = (outcome(command("train", *options, f"--schedule={s}", out=s))[0] for s in ("linear", "cooled"))
    assert linear["epoch_losses"][:19] == cooled["epoch_losses"][:19]
    assert linear["epoch_losses"][19] != cooled["epoch_losses"][19]


def test_a_run_is_scored_after_update_bn_and_stored_as_it_was(command, images):
    folder = command("train", "--method=spatial")
    result, _ = outcome(folder)
    loaded = datasets.load(images, None, None, torch.device("cpu"))
    plain = ResNet(8, 2, 2).eval()
    plain.load_state_dict(Study.open(folder).checkpoint("spatial-linear", 0)["model"])
    assert scoring.evaluate(plain, loaded.test)["loss"] == pytest.approx(result["test"]["loss"], abs=2e-5)
    torch.optim.swa_utils.update_bn((data.standardise(x) for x, _ in data.shuffled(loaded.train, 12, 0)), plain)
    assert scoring.evaluate(plain, loaded.test)["loss"] == pytest.approx(result["recalibrated"]["loss"], abs=2e-5)
    assert result["recalibrated"]["loss"] != pytest.approx(result["test"]["loss"], abs=1e-3)


def test_the_learning_rate_falls_where_it_is_told_to(command):
    folder = command("train", "--decay-at", "25", "75")
    state = Study.open(folder).checkpoint("sdc-linear-filter", 0)
    assert list(state["decay"]["milestones"]) == [1, 3]
    assert state["optimizer"]["param_groups"][0]["lr"] == pytest.approx(1e-3)


@pytest.mark.parametrize("options", [["--method=combined"], ["--method=literal", "--optimizer=adam"]])
@pytest.mark.parametrize("writes", [1, 2, 3, 4], ids=["first", "second", "last", "result"])
def test_a_run_killed_while_writing_resumes_to_the_same_bits(command, monkeypatch, options, writes):
    options = [*options, "--epochs=3"]
    unbroken = outcome(command("train", *options, out="unbroken"))
    calls = iter(range(writes))  # The settings are written first.

    def die(descriptor):
        if next(calls, None) is None:
            os.ftruncate(descriptor, 10)
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store.os, "fsync", die)
        command("train", *options)
    epochs, shuffled = [], train.shuffled
    monkeypatch.setattr(train, "shuffled", lambda *arguments: epochs.append(1) or shuffled(*arguments))
    assert outcome(command("train", *options)) == unbroken
    assert len(epochs) == 4 - writes


def test_a_sweep_skips_finished_runs_and_those_of_another_process(command, capsys):
    folder = command("train", "--method=none")
    finished = (folder / "none-seed0.json").stat().st_mtime_ns
    with FileLock(folder / "cutout-seed0.lock"):
        command("sweep", "--variants", "none", "cut*", "--seeds=2")
    results = Study.open(folder).results()
    assert [(result["variant"], result["seed"]) for result in results] == [("cutout", 1), ("none", 0), ("none", 1)]
    assert results[1]["first_losses"] != results[2]["first_losses"]
    assert (folder / "none-seed0.json").stat().st_mtime_ns == finished
    assert "cutout-seed0: running in another process" in capsys.readouterr().out


@pytest.mark.parametrize("per", ["filter", "connection"])
def test_activation_scores_the_trained_network(command, images, per):
    folder = command("train", f"--per={per}")
    main(["activation", str(folder), f"--data={images}", "--device=cpu"])
    (result,) = Study.open(folder).results()
    scores = result["activation"]
    assert scores.pop("images") == 8
    assert {"epoch": 2, **scores["plain"]} == result["test"]
    assert len({score["loss"] for score in scores.values()}) == (5 if per == "filter" else 4)


def test_activation_needs_the_checkpoint_and_the_same_data(command, images):
    arguments = ["activation", str(folder := command("train")), f"--data={images}", "--device=cpu"]
    (folder / f"{RUN}.pt").unlink()
    with pytest.raises(SystemExit, match="lacks the last checkpoint"):
        main(arguments)
    (images / "test/down/00.png").unlink()
    with pytest.raises(SystemExit, match="trained on other data"):
        main(arguments)


# Trains once unbroken, once with a stop after the first epoch, and notes what each process ended with.
DISTRIBUTED = """
import contextlib, json, sys
from pathlib import Path
import torch.distributed as dist
from examples.cifar10 import train
from examples.cifar10.__main__ import main

folder, train_epoch, seen = Path(sys.argv[1]), train.Run._train_epoch, {}
dist.init_process_group("gloo")
destroy = dist.destroy_process_group
dist.init_process_group = dist.destroy_process_group = lambda *arguments: None

def spy(run, epoch, bar):
    if epoch == stop:
        raise KeyboardInterrupt
    hook = run.model.register_forward_pre_hook(lambda model, inputs: seen.update(input=inputs[0][:, 0, 9, 9].tolist()))
    with hook:
        train_epoch(run, epoch, bar)
    seen["weights"] = run.model.blocks[-1].conv2.weight.tolist()

train.Run._train_epoch = spy
for out, stop in ("unbroken", None), ("resumed", 2), ("resumed", None):
    with contextlib.suppress(KeyboardInterrupt):
        main(["train", *sys.argv[2:], f"--out={folder / out}"])
    dist.barrier()
(folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(seen))
destroy()
"""


def torchrun(processes, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([*launcher, f"--nproc-per-node={processes}", *arguments], env=environment, check=True, timeout=140)


def test_torchrun_trains_in_two_processes(tiny, tmp_path, command):
    options = "--method=none", "--epochs=1"
    torchrun(2, "-m", "examples.cifar10", "train", *tiny, *options, f"--out={tmp_path / 'two'}")
    assert Study.open(tmp_path / "two").settings["processes"] == 2
    two, one = (outcome(folder)[0]["first_losses"] for folder in (tmp_path / "two", command("train", *options)))
    assert one != two == pytest.approx(one, rel=0.05)  # Only BatchNorm's statistics differ.


@pytest.mark.exhaustive
def test_three_processes_split_each_batch_share_weights_and_resume_exactly(tiny, tmp_path):
    (tmp_path / "script.py").write_text(DISTRIBUTED)
    torchrun(3, str(tmp_path / "script.py"), str(tmp_path), *tiny)
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "unbroken")
    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(3)]
    assert ranks[0]["weights"] == ranks[1]["weights"] == ranks[2]["weights"]
    assert torch.tensor([rank["input"] for rank in ranks]).unique(dim=0).shape == (3, 4)
