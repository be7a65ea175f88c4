"""Every private name of torch that the package uses. tests/integration/test_torch_internals.py pins their meaning.

A torch that lacks one still imports the package. The name is then listed in `MISSING` and stands for a function that
returns False, and convolutions run as plain operations, which need none of them.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

MISSING: list[str] = []


def _find(path: str) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        MISSING.append(f"torch.{path}")
        return lambda *_: False


def _find_in_cuda_build(path: str) -> Any:
    return _find(path) if torch.backends.cuda.is_built() else lambda *_: False


# Who is watching a call.
in_func_transform = _find("_C._are_functorch_transforms_active")
dispatch_modes = _find("_C._len_torch_dispatch_stack")
in_jit_trace = _find("_C._is_tracing")
any_autocast = _find("_C._is_any_autocast_enabled")
_function_modes = _find("overrides._get_current_function_mode_stack")
_saved_tensor_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")
_find("autograd.forward_ad._current_level")
_find("compiler._is_exporting_flag")

# Where autograd stands. Each thread numbers the nodes that it makes, and a node's `_sequence_nr()` is its number.
backward_pass_id = _find("_C._current_graph_task_id")
running_node = _find("_C._current_autograd_node")
next_node_number = _find("_C._autograd._get_sequence_nr")
_forward_ad_enabled = _find("_C._is_fwd_grad_enabled")

# What a tensor is.
_tensor_guards = _find("_C._dynamo.guards.TensorGuards")
is_batched_gradient = _find("_C._functorch.is_legacy_batchedtensor")
_dispatch_key_names = _find("_C._dispatch_key_set")

# Every call reads these flags, and the public properties of `torch.backends` cost several times as much.
onednn_enabled = _find("_C._get_mkldnn_enabled")
_deterministic_algorithms = _find("_C._get_deterministic_algorithms")
_cudnn_deterministic = _find("_C._get_cudnn_deterministic")
_cudnn_enabled = _find("_C._get_cudnn_enabled")
_cudnn_benchmark = _find("_C._get_cudnn_benchmark")
_float32_precision = _find("_C._get_fp32_precision_getter")

# A view that autograd takes for a tensor of its own: (tensor, shape). Nothing else may hold that tensor.
view_of_temporary = _find("ops.aten._unsafe_view")

# Streams.
raw_stream = _find_in_cuda_build("_C._cuda_getCurrentRawStream")
stall_stream = _find("cuda._sleep")

# Allocation without the dispatcher, as Inductor's generated code does it: (shape, strides, dtype).
empty_on_cpu = _find("_C._dynamo.guards._empty_strided_cpu")

_function_base = _find("_C._FunctionBase")
_set_frame_strategy = _find("_C._dynamo.eval_frame.set_code_exec_strategy")
_frame_strategy = _find("_C._dynamo.eval_frame._FrameExecStrategy")
_skip_frame = _find("_C._dynamo.eval_frame._FrameAction.SKIP")

_onednn_has_bfloat16 = _find("ops.mkldnn._is_mkldnn_bf16_supported")
_onednn_has_float16 = _find("ops.mkldnn._is_mkldnn_fp16_supported")


def in_forward_mode() -> bool:
    return getattr(forward_ad, "_current_level", -1) >= 0


def in_backward_pass() -> bool:
    return backward_pass_id() >= 0


def under_saved_tensor_hooks() -> bool:
    return bool(_saved_tensor_hooks(True))


def pack_hook() -> Any:
    """Return the innermost hook that packs saved tensors, or None."""
    hooks = _saved_tensor_hooks(True)
    return hooks[0] if hooks else None


def in_autograd_function() -> bool:
    """Say whether the ``forward`` of an `autograd.Function` is running, which switches forward mode off."""
    return not (_forward_ad_enabled() or torch.is_inference_mode_enabled() or MISSING)


def function_modes() -> list[Any]:
    return _function_modes() or []


def without_dispatch_modes() -> Any:
    return torch.utils._python_dispatch._disable_current_modes()


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy with one launch, if the tensors are alike and on one GPU."""
    torch._foreach_copy_(targets, sources)


def is_exporting() -> bool:
    # In torch 2.11, torch.compiler.is_exporting() is true under torch.compile as well.
    return getattr(torch.compiler, "_is_exporting_flag", False)


def activation_memory_budget() -> float:
    """Only the compiler loads this setting, so read it only while compiling."""
    return torch._functorch.config.activation_memory_budget


def region_memory_budget() -> float | None:
    """Return the budget of the region that the compiler is tracing, which overrides the general one."""
    return torch.fx.traceback.get_current_meta().get("custom", {}).get("_region_activation_memory_budget")


def recomputes_aggressively() -> bool:
    """Only the compiler loads this setting, too."""
    return torch._functorch.config.aggressive_recomputation


def allowing_side_effects(function: Callable[..., Any], *arguments: Any) -> Any:
    """While compiling, call a function whose side effects a checkpoint would otherwise refuse."""
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *arguments)


def matcher(*tensors: Tensor) -> Callable[..., bool]:
    """Return a quick test of whether other tensors are of the same kind as these, which it does not keep.

    It compares type, dispatch keys (with those that the thread has switched on or off), dtype, device, shape, strides
    and ``requires_grad``. It may say no if one tensor is passed twice.
    """
    return _tensor_guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def dispatch_key_names(tensor: Tensor) -> set[str]:
    """Name what torch's dispatcher sees in a tensor, such as ``CPU``, ``AutogradCPU`` and ``Negative``."""
    return set(_dispatch_key_names(tensor).removeprefix("DispatchKeySet(").removesuffix(")").split(", "))


def gpu_flags() -> tuple[bool, bool, bool, bool, bool]:
    """Return whether these are on: determinism, cuDNN, cuDNN's benchmark mode, TF32, and graph capture."""
    return (
        _deterministic_algorithms() or _cudnn_deterministic(),
        _cudnn_enabled(),
        _cudnn_benchmark(),
        uses_tf32(),
        torch.cuda.is_current_stream_capturing(),
    )


def uses_tf32() -> bool:
    return _float32_precision("cuda", "conv") == "tf32"


def onednn_supports(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available() or dtype == torch.float64:
        return False
    return dtype == torch.float32 or (_onednn_has_bfloat16 if dtype == torch.bfloat16 else _onednn_has_float16)()


def direct_apply(function: Any) -> Callable[..., Any]:
    """Return an `autograd.Function`'s ``apply`` without its Python wrapper, which only serves `torch.func`."""
    return function.apply if MISSING else vars(_function_base)["apply"].__get__(None, function)


def never_compiled(function: Function) -> Function:
    """Keep the compiler out of a function and all that it calls, since it cannot follow raw pointers.

    Eager code can run inside a compiled region, which then compiles each new frame. `torch.compiler.disable` would
    prevent that too, but it loads the compiler and adds to every call.
    """
    if not MISSING:
        _set_frame_strategy(function.__code__, _frame_strategy(_skip_frame, _skip_frame))
    return function
