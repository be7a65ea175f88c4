"""Write this folder's files. Run it with the package of commit 64f2878: they stand for what its users have stored."""

import pickle
from pathlib import Path

import torch
from torch import nn

import sdc_fast
from sdc_fast import schedules

FOLDER = Path(__file__).parent


def build():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 6, 3, padding=1),
        nn.Conv2d(6, 6, 3, padding=1, padding_mode="reflect"),
        sdc_fast.SDConv2d(6, 6, 5, padding=2, groups=6, rate=0.6, per="sample"),
        sdc_fast.SDConv2d(6, 6, (3, 1), padding="same", bias=False, rate=0.4, per="connection", backend="masked"),
        sdc_fast.MixConv2d(6, (3, 1, 5), stride=2),
    )
    sdc_fast.convert(model, 0.8, include="1")
    return model, sdc_fast.RateScheduler(model, schedules.linear(4))


def results(model, scheduler, x):
    """Return the outputs of evaluation and of two training steps, and the random number that comes next."""
    torch.manual_seed(1)
    found = [model.eval()(x), model.train()(x)]
    scheduler.step()
    return [result.detach() for result in (*found, model(x), torch.rand(1))]


if __name__ == "__main__":
    model, scheduler = build()
    scheduler.step()
    scheduler.step()
    x = torch.randn(2, 3, 7, 6)
    torch.save(model, FOLDER / "model.pt")
    torch.save({"model": model.state_dict(), "scheduler": scheduler.state_dict()}, FOLDER / "states.pt")
    others = [schedules.piecewise([2, 4]), schedules.exponential(20)]
    (FOLDER / "scheduler.pickle").write_bytes(pickle.dumps((scheduler, others)))
    with sdc_fast.sampling(model):
        torch.save(model[1].eval(), FOLDER / "layer_while_sampling.pt")
    torch.save({"input": x, "results": results(model, scheduler, x)}, FOLDER / "results.pt")
