"""One kernel launch with everything fixed but its pointers."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

# Grids are one-dimensional, because the other two dimensions stop at 65,535.
MOST_PROGRAMS = 2**31 - 1


class Launch:
    """Launch a kernel on the current device and stream. Its arguments are tensors, then ``fixed``.

    Triton works out on every call which compiled kernel the arguments need, and on small layers that takes longer than
    the kernel. So only the first call goes that way, and later ones start what it compiled. They must pass tensors of
    the same dtypes and alignment, and None in the same places.
    """

    def __init__(self, kernel: Any, programs: int, *fixed: Any, **options: int | None) -> None:
        if programs > MOST_PROGRAMS:
            raise RuntimeError(
                f"the problem needs {programs} programs, and a launch holds {MOST_PROGRAMS}; split the batch"
            )
        self.kernel, self.grid, self.fixed, self.options = kernel, (programs, 1, 1), fixed, options
        self.start: Callable[..., None] | None = None

    def __call__(self, *tensors: Tensor | None) -> None:
        if self.start is not None:
            self.start(*[None if tensor is None else tensor.data_ptr() for tensor in tensors], *self.fixed)
        elif (compiled := self.kernel[self.grid](*tensors, *self.fixed, **self.options)) is not None:
            self.start = compiled[self.grid]  # The interpreter compiles nothing, and returns None.
