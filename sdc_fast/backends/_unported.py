"""Plans for backends whose kernels still take int64 radii. Goes when the last of them reads levels."""

import torch


def _decode(levels, rings):
    return torch.bucketize(levels.to(rings.values.dtype), rings.values[0], right=True).flatten() - 1, rings.values[1]


def plans(forward, backward):
    def plan_forward(problem, variant):
        def run(x, w, bias, levels, rings):
            radius, scale = _decode(levels, rings)
            return forward(problem, x, w, radius, bias, scale, variant)

        return run

    def plan_backward(problem, picks, needs):
        return lambda dy, x, w, levels, rings: backward(problem, dy, x, w, *_decode(levels, rings), needs, picks)

    return plan_forward, plan_backward
