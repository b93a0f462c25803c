"""A training step of a small transformer, with rms_norm and FusedAdam, and with torch's rms_norm and fused AdamW."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn
from torch.nn import functional

from benchmarks import clock
from benchmarks.harness import Result
from op_builder import ops

LAYERS, WIDTH, HEADS, VOCAB = 6, 512, 8, 8192
Norm = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def _torch_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, (WIDTH,), weight, 1e-6)


class Layer(nn.Module):
    def __init__(self, norm: Norm) -> None:
        super().__init__()
        self.norm = norm
        self.before_attention, self.before_mlp = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.ones(WIDTH))
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.norm(x, self.before_attention)).unflatten(-1, (3 * HEADS, -1)).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(*heads.chunk(3, 1), is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm(x, self.before_mlp))))


def _trainer(norm: Norm, kind: Callable[..., torch.optim.Optimizer], tokens: torch.Tensor) -> clock.Work:
    """Float32 weights under bfloat16 autocast."""
    torch.manual_seed(0)
    with tokens.device:
        layers = (Layer(norm) for _ in range(LAYERS))
        model = nn.Sequential(nn.Embedding(VOCAB, WIDTH), *layers, nn.Linear(WIDTH, VOCAB, bias=False))
    optimizer = kind(model.parameters(), lr=3e-4)

    def step() -> torch.Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
            loss = functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def run(device: str, quick: bool) -> Iterator[Result]:
    # On an H100, the host limits the first and the GPU the second.
    for batch, length in [(4, 128), (64, 512)] if device == "cuda" else [(1, 128)]:
        tokens = torch.randint(VOCAB, (batch, length + 1), device=device)
        ours = _trainer(ops.rms_norm, ops.FusedAdam, tokens)
        theirs = _trainer(_torch_norm, partial(torch.optim.AdamW, fused=True), tokens)
        for _ in range(3):
            assert math.isclose(float(ours().detach()), float(theirs().detach()), rel_tol=0.01)
        took = clock.microseconds(device, 7 if quick else 21, ours=ours, theirs=theirs)
        what = f"training step, {LAYERS} layers of width {WIDTH}, {batch} × {length} tokens"
        yield Result(what, took["ours"] / 1000, took["theirs"] / 1000, "ms", "torch's rms_norm and fused AdamW", 1)
