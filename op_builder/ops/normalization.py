"""RMS normalisation, with a tuned forward and a backward."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from op_builder import tuning
from op_builder.ops.bundled import Bundled, OnCPU, OnGPU, OnSYCL, register

# From here on the GPU is full, so more rows do not change which variant wins.
_MANY_ROWS = 65536


class _Forward(Bundled):
    NAME = FOLDER = "rms_norm"
    BUILD_VAR = "OP_BUILDER_BUILD_RMS_NORM"

    def schemas(self) -> Iterable[str]:
        return ["rms_norm(Tensor x, Tensor weight, float eps) -> Tensor"]

    def outputs(self, op: str, *args: Any) -> torch.Tensor:
        return torch.empty_like(args[0], memory_format=torch.contiguous_format)


def _features(x: torch.Tensor, weight: torch.Tensor, eps: float) -> dict[str, object]:
    width = weight.numel() or 1
    rows = x.numel() // width
    return {"rows": rows if rows < _MANY_ROWS else _MANY_ROWS, "width": width, "itemsize": x.itemsize}


def _reference(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x.float(), weight.shape, weight.float(), eps)


def _examples(device: torch.device) -> Iterator[tuple[Any, ...]]:
    """Powers of two, and seeded shapes between them."""
    draw, most = random.Random(0), 2**22 if device.type == "cpu" else 2**30
    shapes = [(4**rows, 2**width) for rows in range(9) for width in range(7, 15)]
    shapes += [(round(2 ** draw.uniform(0, 16)), 64 * round(2 ** draw.uniform(1, 8))) for _ in range(200)]
    for rows, width in shapes:
        for dtype in (torch.bfloat16, torch.float32):
            if rows * width * dtype.itemsize <= 2 * most:
                yield *(torch.randn(size, dtype=dtype, device=device) for size in ((rows, width), width)), 1e-6


def _tuned(space: dict[str, list[int]], **default: int) -> Any:
    sizes = [tuning.product("width", "itemsize"), tuning.product("rows", "width", "itemsize")]
    return tuning.autotune(
        "rms_norm",
        space=space,
        default=default,
        features=_features,
        derived=sizes,
        reference=_reference,
        examples=_examples,
        automatic=False,
    )


@_tuned({"GRAIN": [4096, 32768, 262144]}, GRAIN=32768)
class RmsNormCPU(_Forward, OnCPU):
    pass


@_tuned({"THREADS": [8, 16, 32, 64, 128, 256, 512, 1024], "VECTORS": [2, 4]}, THREADS=256, VECTORS=2)
class RmsNormGPU(_Forward, OnGPU):
    pass


@_tuned({"THREADS": [32, 128, 256]}, THREADS=128)
class RmsNormSYCL(_Forward, OnSYCL):
    pass


class _Backward(Bundled):
    NAME, FOLDER, BUILD_VAR = "rms_norm_backward", _Forward.FOLDER, _Forward.BUILD_VAR

    def schemas(self) -> Iterable[str]:
        return ["rms_norm_backward(Tensor grad, Tensor x, Tensor weight, float eps) -> (Tensor, Tensor)"]

    def outputs(self, op: str, *args: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """The gradient of x, and partial sums of that of the weight: one row for each worker."""
        _, x, weight, _ = args
        parts = torch.sym_min(x.numel() // torch.sym_max(weight.numel(), 1), 64 if x.is_cpu else 1024)
        return x.new_empty(x.shape), x.new_zeros((parts, weight.numel()), dtype=torch.float32)


class BackwardCPU(_Backward, OnCPU):
    def cxx_args(self) -> Iterable[str]:
        # Lets the sums over a row, which the GPUs share with this code, be vectorised.
        return [*super().cxx_args(), "-fassociative-math", "-fno-signed-zeros"]


class BackwardGPU(_Backward, OnGPU):
    pass


class BackwardSYCL(_Backward, OnSYCL):
    pass


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, weight, ctx.eps = inputs
    ctx.save_for_backward(x, weight)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
    x, weight = ctx.saved_tensors
    grad_x, partial = _ops.rms_norm_backward(grad.contiguous(), x, weight, ctx.eps)
    return grad_x, partial.sum(0).to(weight.dtype), None


_ops = register(RmsNormCPU(), RmsNormGPU(), RmsNormSYCL(), BackwardCPU(), BackwardGPU(), BackwardSYCL())
torch.library.register_autograd(_ops.rms_norm.default, _backward, setup_context=_save)


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    """`x / sqrt(mean(x², last dimension) + eps) * weight`, computed in float32 and returned in x's dtype.

    x is float32, float16 or bfloat16. A weight of another dtype is cast to x's first.

    >>> rms_norm(torch.full((1, 2), 3.0), torch.tensor([1.0, 2.0]), 0.0)
    tensor([[1., 2.]])
    """
    if weight.dtype != x.dtype:
        weight = weight.to(x.dtype)
    result: torch.Tensor = _ops.rms_norm.default(x.contiguous(), weight.contiguous(), eps)
    return result
