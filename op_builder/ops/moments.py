"""Float32 state for many parameters, back to back in a few blocks.

Each tensor that crosses the dispatcher costs the host about as long as a GPU takes to update 50,000 values. A block
crosses once for all that it holds.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

# In values. Blocks this small can reuse the memory that activations have left in torch's allocator.
_BLOCK = 2**22
# Each tensor starts at a multiple of this many values, as `adam.h` expects.
_ALIGNMENT = 16


def _room(param: torch.Tensor) -> int:
    return -(-param.numel() // _ALIGNMENT) * _ALIGNMENT


def _runs(params: Sequence[torch.Tensor]) -> Iterator[Sequence[torch.Tensor]]:
    start = filled = 0
    for index, param in enumerate(params):
        if filled and param.numel() and filled + _room(param) > _BLOCK:
            yield params[start:index]
            start, filled = index, 0
        filled += _room(param)
    yield params[start:]


class Blocks:
    """Remembers where it put tensors, and holds none: users may replace, move or free any of them."""

    def __init__(self) -> None:
        self._addresses: list[int] = []
        # For each block, the index of its first tensor and its size.
        self._blocks: list[tuple[int, int]] = []

    def zeros(self, params: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
        """One tensor for each of these contiguous parameters of one device."""
        for run in _runs(params):
            block, at = torch.zeros(sum(map(_room, run)), dtype=torch.float32, device=run[0].device), 0
            self._blocks.append((len(self._addresses), block.numel()))
            for param in run:
                # Not a view, which would keep its block alive after its `.data` is moved to another device.
                tensor = block.new_empty(0).set_(block.untyped_storage(), at, param.shape, param.stride())
                self._addresses.append(tensor.data_ptr())
                at += _room(param)
                yield tensor

    def holding(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
        """The blocks, if these are all of their tensors and each is where it was put."""
        if len(tensors) != len(self._addresses) or list(map(torch.Tensor.data_ptr, tensors)) != self._addresses:
            return None
        blocks = [tensors[first].new_empty(0).set_(tensors[first].untyped_storage()) for first, _ in self._blocks]
        # The allocator may have given the same addresses to tensors of their own.
        return blocks if [block.numel() for block in blocks] == [size for _, size in self._blocks] else None
