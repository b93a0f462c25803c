"""Where a tensor's values lie. An op checks what it is given, but torch's own would read memory that is gone."""

from __future__ import annotations

from typing import Any

import torch

from op_builder.live import tensors


def is_distributed(tensor: object) -> bool:
    return hasattr(tensor, "placements")  # the module of DTensor is slow to import


def shard(tensor: Any) -> torch.Tensor:
    """This rank's part of a DTensor, or any other tensor itself."""
    local: torch.Tensor = tensor.to_local() if is_distributed(tensor) else tensor
    return local


def check_storage(name: str, value: object) -> None:
    """Call this before a torch op reads a user's tensor."""
    if isinstance(value, torch.Tensor) and not torch.compiler.is_compiling():
        tensors.check_storage(name, shard(value))


def contiguous(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Quicker than the copy that an op would make, and a backward can keep it."""
    if tensor.is_contiguous():
        return tensor
    check_storage(name, tensor)
    return tensor.contiguous()
