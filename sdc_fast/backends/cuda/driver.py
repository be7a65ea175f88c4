"""Load and launch kernels through the CUDA driver, in torch's context and on its current stream."""

import array
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from sdc_fast import _compat
from sdc_fast.backends.cuda import nvrtc
from sdc_fast.backends.cuda.plans import Launch
from sdc_fast.backends.cuda.program import Program

# Takes the tensors of `Arguments` in csrc/cuda/common.cuh, in their order.
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor], None]

# torch's default stream. It goes by its own handle, since cuda-bindings can be set to give 0 another meaning.
LEGACY_STREAM = 1


def versions() -> str:
    """Name the versions of NVRTC and of the CUDA interface that the driver offers."""
    return f"NVRTC {'.'.join(map(str, nvrtc.version()))}, driver {_checked(driver.cuDriverGetVersion())}"


class Device:
    """One GPU. A RuntimeError from the constructor says why it cannot be used.

    Kernels live in the device's primary context, which is torch's. A thread may have another device selected, or
    (autograd's threads, at first) no context at all. It then borrows this one for the call.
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
        blocks, threads, in_place = launch.blocks, launch.program.threads, contextlib.nullcontext()
        template = array.array("Q", (*[0] * 7, *launch.numbers))
        raw_stream, current_context, launch_kernel = _compat.raw_stream, driver.cuCtxGetCurrent, driver.cuLaunchKernel

        def run(
            source: Tensor, other: Tensor, levels: Tensor, rings: Tensor, bias: Tensor | None, result: Tensor
        ) -> None:
            # The driver wants a list of pointers to the arguments, and copies them before it returns. The first word
            # is that list, and the rest is the one argument. Each call has its own, since threads share a plan.
            words = template[:]
            words[1], words[2], words[3] = source.data_ptr(), other.data_ptr(), levels.data_ptr()
            words[4], words[5], words[6] = rings.data_ptr(), 0 if bias is None else bias.data_ptr(), result.data_ptr()
            address = words.buffer_info()[0]
            words[0] = address + 8
            stream = raw_stream(index) or LEGACY_STREAM
            with in_place if current_context()[1] == context else self._borrowed_context():
                _checked(launch_kernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, address, 0))

        return run

    def _function(self, program: Program) -> Any:
        with self._loading:
            if program not in self._functions:
                code = nvrtc.cubin(program, self.architecture)
                with self._borrowed_context():
                    module = _checked(driver.cuModuleLoadData(code))
                    self._functions[program] = _checked(driver.cuModuleGetFunction(module, program.kernel.encode()))
            return self._functions[program]

    @contextlib.contextmanager
    def _borrowed_context(self) -> Iterator[None]:
        _checked(driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()


def _checked(returned: tuple[Any, ...]) -> Any:
    if returned[0]:
        raise RuntimeError(f"the CUDA driver failed with {returned[0].name}")
    return returned[-1]
