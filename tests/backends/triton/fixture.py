"""Run the Triton kernels here: on a GPU if there is a suitable one, and otherwise in Triton's interpreter.

The stock interpreter is chosen when Triton is imported, checks no bounds and is wrong in bfloat16. `interpreter` can be
entered at any time, checks every access against the launch's own tensors, and rounds as a card does.
"""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch

from sdc_fast._core import memo
from sdc_fast.backends.triton import device


@dataclasses.dataclass
class Record:
    """What one launch did."""

    kernel: str
    loaded: int = 0  # Floating-point elements.
    products: int = 0  # Multiply-adds, on masked elements too.


def simulated():
    return not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0)


@contextlib.contextmanager
def fixture():
    pytest.importorskip("triton")
    if simulated():
        with interpreter():
            yield torch.device("cpu")
    else:
        memo.forget()  # A test may patch what plans are made from.
        try:
            yield torch.device("cuda", torch.cuda.current_device())
        finally:
            memo.forget()


def _widen_bfloat16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


@contextlib.contextmanager
def interpreter():
    """Interpret every kernel, and yield a list that gains a `Record` for each launch."""
    triton = pytest.importorskip("triton")
    from triton.runtime import interpreter as stock

    tl, builder, handle = triton.language, stock.InterpreterBuilder, stock.TensorHandle
    load, store, dot, cast = (
        builder.create_masked_load,
        builder.create_masked_store,
        builder.create_dot,
        builder.cast_impl,
    )
    records, extents, rewritten = [], [], {}

    def check_bounds(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data != 0, pointers.data.shape)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            assert any(start <= low and high < end for start, end in extents), "access out of bounds"
        return addresses.size

    def checked_load(self, pointers, mask, *rest):
        records[-1].loaded += check_bounds(pointers, mask) * pointers.get_element_ty().is_floating()
        return load(self, pointers, mask, *rest)

    def checked_store(self, pointers, value, mask, *rest):
        check_bounds(pointers, mask)
        return store(self, pointers, value, mask, *rest)

    def mended_dot(self, left, right, sums, precision, *rest):
        records[-1].products += left.data.size * right.data.shape[-1]
        if left.dtype == tl.bfloat16:
            left, right = (handle(_widen_bfloat16(side.data), tl.float32) for side in (left, right))
        elif left.dtype == tl.float32 and precision.name == "TF32":  # Tensor cores drop the last 13 bits.
            left, right = (
                handle((side.data.view(np.int32) & -8192).view(np.float32), tl.float32) for side in (left, right)
            )
        return dot(self, left, right, sums, precision, *rest)

    def counted_fma(self, x, y, z):
        records[-1].products += z.data.size
        return handle(x.data * y.data + z.data, z.dtype.scalar)

    def mended_cast(self, source, target):
        if (source.dtype.scalar, target.scalar) == (tl.bfloat16, tl.float32):
            return handle(_widen_bfloat16(source.data), tl.float32)
        if (source.dtype.scalar, target.scalar) == (tl.float32, tl.bfloat16):
            rounded = torch.from_numpy(source.data.copy()).bfloat16()
            return handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
        return cast(self, source, target)

    def bfloat16_constant(self, value):
        return mended_cast(self, self.get_fp32(value), tl.bfloat16)

    def run(kernel, *arguments, grid, warmup, **options):
        records.append(Record(kernel.fn.__name__))
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        extents[:] = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
        scope = stock._patch_lang(tl.standard.sum.fn)  # Triton's own functions reach the language through `core`.
        try:
            with np.errstate(all="ignore"):
                stock.InterpretedFunction(kernel.fn).run(*arguments, grid=grid, warmup=warmup, **options)
        finally:
            scope.restore()

    def call(function, *arguments, **keywords):
        if function.fn not in rewritten:
            rewritten[function.fn] = stock.InterpretedFunction(function.fn).rewrite()
        return rewritten[function.fn](*arguments, **keywords)

    mends = {
        "create_masked_load": checked_load,
        "create_masked_store": checked_store,
        "create_dot": mended_dot,
        "create_fma": counted_fma,
        "cast_impl": mended_cast,
    }
    # Checking each integer operation for overflow takes most of the interpreter's time, and asserts nothing in it.
    options = dataclasses.replace(stock.interpreter_builder.options, sanitize_overflow=False)
    memo.forget()
    try:
        with (
            mock.patch.multiple(builder, **mends),
            mock.patch.object(builder, "get_bf16", bfloat16_constant, create=True),
            mock.patch.object(stock.interpreter_builder, "options", options),
            mock.patch.multiple(triton.JITFunction, run=run, __call__=call),
            mock.patch.multiple(
                device, interpreting=lambda: True, INTERPRETER_DTYPES=(*device.INTERPRETER_DTYPES, torch.bfloat16)
            ),
        ):
            yield records
    finally:
        memo.forget()
