"""The calls into `cudnn.flex_attention`. Its interface is experimental, so only this module touches it."""

import functools
import importlib
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ringflash.base.checks import error_summary
from ringflash.kernels.contract import AttentionParams, BackwardInputs, Result


@functools.cache
def capability(device: torch.device) -> int:
    """An NVIDIA GPU's compute capability, such as 90. For any other device it is 0."""
    if device.type != "cuda" or torch.version.hip:
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def is_blackwell(device: torch.device) -> bool:
    """Whether this is a B200 or B300. The library has no kernels for the other GPUs of that name."""
    return capability(device) in (100, 103)


def load() -> ModuleType:
    return importlib.import_module("cudnn.flex_attention")


@functools.cache
def import_fault() -> str | None:
    try:
        load()
    except Exception as error:  # It loads several native libraries, and each can fail in its own way.
        return f"it needs `pip install 'ringflash[blackwell]'` ({error_summary(error)})"
    return None


@contextmanager
def _compiling() -> Iterator[None]:
    """It prints a line for each kernel that it compiles, and its compiler warns of the library's own code."""
    with redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        yield


def mask_plan(spans: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Any:
    """The library's form of `BlockMask.by_query`, for inputs of these shapes. This waits for the GPU."""
    lo_and_hi = spans.expand(len(q), -1, -1).transpose(0, 1).flatten(1)
    ends = pad(lo_and_hi, (0, 0, 1, 0))[None].contiguous()  # (0, lo, hi) means the keys [0, 0) and [lo, hi).
    with _compiling():
        return load().create_mask_plan(ends, *map(_aligned, (q, k, v)), build_backward=True)


class FlexAttention:
    """Both passes for one mask and one shape of inputs. They overwrite their results, in the inputs' dtype.

    A query that sees no key gets an output of zeros and an LSE of -inf.
    """

    def __init__(self, spans: Tensor, q: Tensor, k: Tensor, v: Tensor) -> None:
        self._plan = mask_plan(spans, q, k, v)
        self._operations: dict[tuple[Any, ...], Any] = {}

    def forward(self, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, result: Result) -> None:
        tensors = *map(_aligned, (q, k, v)), result.out
        self._run(load().FlexAttentionFwd, tensors, result.lse, params.scale)

    def backward(
        self, inputs: BackwardInputs, params: AttentionParams, dq: Tensor, dk: Tensor, dv: Tensor
    ) -> None:
        q, k, v, dout = map(_aligned, (inputs.q, inputs.k, inputs.v, inputs.dout))
        tensors = q, k, v, inputs.result.out, dout, inputs.result.lse, dq, dk, dv
        assert inputs.dlse is not None
        self._run(
            load().FlexAttentionBwd, tensors, inputs.dlse, params.scale, deterministic=params.deterministic
        )

    def _run(
        self, kind: Any, tensors: tuple[Tensor, ...], last: Tensor, scale: float, **options: bool
    ) -> None:
        """An operation is bound to its tensors' strides. The library shares compiled kernels among them."""
        key = kind, *options.values(), *(x.stride() for x in (*tensors, last))
        if key not in self._operations:
            operation = kind(*tensors, self._plan, last, **options)
            with _compiling():
                operation.compile()
            self._operations[key] = operation
        operation = self._operations[key]
        workspace = last.new_empty(operation.workspace_size, dtype=torch.uint8)
        operation.execute(*tensors, self._plan, last, workspace=workspace, softmax_scale=scale)


def _aligned(x: Tensor) -> Tensor:
    """`x`, or a copy if the library cannot read it in place, or would compile again for a stride of 0."""
    unit = 128 if x.shape[3] == 256 else 16  # bytes
    *strides, column = x.stride()
    offsets = x.data_ptr(), *(stride * x.element_size() for stride in strides)
    fits = column == 1 and all(strides) and not any(offset % unit for offset in offsets)
    return x.detach() if fits else x.detach().clone(memory_format=torch.contiguous_format)
