"""DistributedDataParallel and FSDP2, in two processes on gloo. Run as a module, this file is one of them."""

import datetime
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sdc_fast
from tests.nn.models import Wrapped, assert_same, images, on_cpu_backends, oracle, small_model

RANKS, STEPS = 2, 3
WRAPPERS = ("ddp", "fsdp2")


def build(backend):
    model = nn.Sequential(small_model(backend), sdc_fast.MixConv2d(4, (1, 3), backend=backend), Wrapped(4, 4, 3))
    sdc_fast.accelerate(model, backend=backend)
    return model, sdc_fast.RateScheduler(model, lambda step: (step + 1) / (STEPS + 1))


def loss(model, rank, step):
    """Each rank has its own data and its own draws, and calls the model twice."""
    torch.manual_seed(100 * rank + step)
    x = images(seed=100 * rank + step)
    return (model(x) - 1).square().mean() + model(-x).square().mean()


def train(wrapper, backend):
    model, scheduler = build(backend)
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh("cpu", (RANKS,))
        for module in (model[0][0], model[0][2], model[0], model[2], model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss(model, dist.get_rank(), step).backward()
        optimizer.step()
        scheduler.step()
    return [(p if wrapper == "ddp" else p.full_tensor()).detach() for p in model.parameters()]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    command = [sys.executable, "-m", "tests.integration.test_distributed", folder]
    root = Path(__file__).parents[2]
    processes = [subprocess.Popen([*command, str(rank)], cwd=root, env=environment) for rank in range(RANKS)]
    try:
        assert [process.wait(300) for process in processes] == [0] * RANKS
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


@on_cpu_backends
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_two_ranks_train_as_one_process_on_both_batches(trained, wrapper, backend):
    model, scheduler = build("masked")
    for step in range(STEPS):
        twin = oracle(model)
        (sum(loss(twin, rank, step) for rank in range(RANKS)) / RANKS).backward()
        torch.optim.SGD(twin.parameters(), 0.1).step()
        model.load_state_dict(twin.state_dict())
        scheduler.step()
    for results in trained:
        assert_same(results[wrapper, backend], model.parameters())


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=datetime.timedelta(seconds=120))
    results = {(wrapper, backend): train(wrapper, backend) for wrapper in WRAPPERS for backend in ("auto", "cpu")}
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
