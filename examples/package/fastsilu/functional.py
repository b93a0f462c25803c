from typing import Any

import torch

import op_builder
from fastsilu.builders import SiluCPU, SiluCUDA


class PureTorch:
    """Serves on devices that have no kernel, and where no binary fits and none can be compiled."""

    @staticmethod
    def silu(x: torch.Tensor) -> torch.Tensor:
        return x * x.sigmoid()

    @staticmethod
    def silu_backward(grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return grad * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


def _save(ctx: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: torch.Tensor) -> Any:
    return _ops.silu_backward(grad.contiguous(), *ctx.saved_tensors)


_ops = op_builder.lazy(SiluCPU(), SiluCUDA(), fallback=PureTorch)
torch.library.register_autograd(_ops.silu.default, _backward, setup_context=_save)


def silu(x: torch.Tensor) -> Any:
    return _ops.silu(x.contiguous())
