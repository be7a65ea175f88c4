"""Load and launch kernels through the CUDA driver, in torch's context and on its current stream."""

import array
import threading
from collections.abc import Callable
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from sdc_fast.backends.cuda import nvrtc
from sdc_fast.backends.cuda.plans import Launch
from sdc_fast.backends.cuda.program import Program

# Takes the tensors of `Arguments` in csrc/cuda/common.cuh, in their order.
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor], None]

# torch's default stream. It goes by its own handle, since cuda-bindings can be set to give 0 another meaning.
LEGACY_STREAM = 1


class Card:
    """One GPU. A RuntimeError from the constructor says why it cannot be used.

    Every call makes the card's primary context, which is torch's, current and then restores the thread's own. The
    thread may have another device selected, or (autograd's threads, at first) no context at all.
    """

    def __init__(self, index: int) -> None:
        properties = torch.cuda.get_device_properties(index)
        self.index = index
        self.multiprocessors = properties.multi_processor_count
        self.architecture = 10 * properties.major + properties.minor
        if self.architecture not in nvrtc.architectures():
            old = self.architecture < min(nvrtc.architectures())
            raise RuntimeError(
                f"NVRTC {'.'.join(map(str, nvrtc.version()))} does not build for sm_{self.architecture}; install "
                + ("torch's cu126 build and cuda-bindings 12" if old else "a torch built for a newer CUDA")
            )
        _checked(driver.cuInit(0))
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index))))
        # Modules stay loaded for good: a captured graph may still launch them.
        self._functions: dict[Program, Any] = {}
        self._loading = threading.Lock()

    def kernel(self, launch: Launch) -> Kernel:
        """Compile and load the launch's program if need be, and return a function that launches it."""
        function, context, index = self._function(launch.program), self._context, self.index
        blocks, threads, batch, splits = launch.blocks, launch.program.threads, launch.batch, launch.splits
        current_stream = torch._C._cuda_getCurrentRawStream

        def run(
            source: Tensor, other: Tensor, radius: Tensor, scale: Tensor | None, bias: Tensor | None, result: Tensor
        ) -> None:
            # The driver wants a list of pointers to the arguments, and copies them before it returns. The first word
            # is that list, and the rest is the one argument.
            words = array.array(
                "Q",
                (
                    0,
                    source.data_ptr(),
                    other.data_ptr(),
                    radius.data_ptr(),
                    0 if scale is None else scale.data_ptr(),
                    0 if bias is None else bias.data_ptr(),
                    result.data_ptr(),
                    batch,
                    splits,
                ),
            )
            address = words.buffer_info()[0]
            words[0] = address + words.itemsize
            stream = current_stream(index) or LEGACY_STREAM
            _checked(driver.cuCtxPushCurrent(context))
            try:
                _checked(driver.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, address, 0))
            finally:
                driver.cuCtxPopCurrent()

        return run

    def _function(self, program: Program) -> Any:
        with self._loading:
            if program not in self._functions:
                code = nvrtc.cubin(program, self.architecture)
                _checked(driver.cuCtxPushCurrent(self._context))
                try:
                    module = _checked(driver.cuModuleLoadData(code))
                    self._functions[program] = _checked(driver.cuModuleGetFunction(module, program.kernel.encode()))
                finally:
                    driver.cuCtxPopCurrent()
            return self._functions[program]


def _checked(returned: tuple[Any, ...]) -> Any:
    if returned[0]:
        raise RuntimeError(f"the CUDA driver failed with {returned[0].name}")
    return returned[-1]
