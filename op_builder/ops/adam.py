"""Adam and AdamW over many tensors at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from op_builder.ops.bundled import Bundled, OnCPU, OnGPU, OnSYCL, register
from op_builder.ops.moments import Blocks

_MOMENTS = ("exp_avg", "exp_avg_sq")


class _Adam(Bundled):
    NAME = FOLDER = "fused_adam"
    BUILD_VAR = "OP_BUILDER_BUILD_FUSED_ADAM"

    def schemas(self) -> Iterable[str]:
        return [
            "adam_step(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] exp_avgs, Tensor(c!)[] exp_avg_sqs, "
            "bool in_blocks, int[] steps, float lr, float beta1, float beta2, float eps, float weight_decay, "
            "bool decoupled) -> ()"
        ]


class AdamCPU(_Adam, OnCPU):
    pass


class AdamGPU(_Adam, OnGPU):
    pass


class AdamSYCL(_Adam, OnSYCL):
    pass


_ops = register(AdamCPU(), AdamGPU(), AdamSYCL())


def _check(group: dict[str, Any]) -> None:
    for name in ("lr", "eps", "weight_decay"):
        if not group[name] >= 0:
            raise ValueError(f"FusedAdam's {name} is {group[name]}; expected 0 or more.")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"FusedAdam's betas are {group['betas']}; expected two numbers from 0 to below 1.")
    for name in ("amsgrad", "maximize"):
        if group.get(name):
            raise ValueError(f"FusedAdam does not support {name}. Use torch.optim.AdamW for it.")


def _laid_out_like(param: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    if other.layout != torch.strided:
        raise RuntimeError("FusedAdam does not take sparse gradients. Use torch.optim.SparseAdam for those parameters.")
    if other.stride() == param.stride() or other.shape != param.shape:  # the kernel refuses another shape
        return other
    return torch.empty_like(param, dtype=other.dtype).copy_(other)


def _is_distributed(param: torch.Tensor) -> bool:
    """Whether it is a `DTensor`, whose module is slow to import."""
    return hasattr(param, "placements")


def _shard(param: Any, other: Any) -> Any:
    """This rank's part of `other`. Under tensor parallelism a gradient may still be a partial sum."""
    if not _is_distributed(param):
        return other
    if other.placements != param.placements:
        other = other.redistribute(placements=param.placements)
    return other.to_local()


def _are_contiguous(tensors: Iterable[torch.Tensor]) -> bool:
    return all(map(torch.Tensor.is_contiguous, tensors))


def _by_device(params: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    devices = dict.fromkeys(map(torch.Tensor.get_device, params))
    return [params] if len(devices) == 1 else [[p for p in params if p.get_device() == each] for each in devices]


def _one_by_one(params: list[Any], grads: list[Any], states: list[dict[str, Any]]) -> list[list[torch.Tensor]]:
    """The op's four lists, for moments that are not in blocks."""
    for name in _MOMENTS:
        if not _are_contiguous([*params, *(state[name] for state in states)]):
            for param, state in zip(params, states, strict=True):
                state[name] = _laid_out_like(param, state[name])
    lists = [params, grads, *([state[name] for state in states] for name in _MOMENTS)]
    if not any(map(_is_distributed, params)):
        return lists
    torch.autograd.graph.increment_version(params)
    return [list(map(_shard, params, tensors)) for tensors in lists]


class FusedAdam(torch.optim.Optimizer):
    """AdamW, or with `adamw_mode=False` Adam with L2 decay, for float32, bfloat16 and float16 parameters.

    The two moments are always float32: in 16 bits the second one underflows or stops decaying. The defaults and the
    `state_dict` are those of `torch.optim.AdamW`.

    >>> optimizer = FusedAdam(model.parameters(), lr=3e-4)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        adamw_mode: bool = True,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "decoupled_weight_decay": adamw_mode})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if "adamw_mode" in param_group:
            param_group["decoupled_weight_decay"] = param_group.pop("adamw_mode")
        _check({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for group in state_dict["param_groups"]:
            _check(group)
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            group.setdefault("decoupled_weight_decay", self.defaults["decoupled_weight_decay"])
        self._blocks.clear()
        for number, (saved, group) in enumerate(zip(state_dict["param_groups"], self.param_groups, strict=True)):
            # torch has cast the moments to each parameter's dtype, so they are taken from the source again.
            sources = {
                param: state_dict["state"].get(index) or dict(self.state[param])
                for index, param in zip(saved["params"], group["params"], strict=True)
                if self.state.get(param)
            }
            for params in _by_device(list(sources)):
                self._start(number, params)
            for param, source in sources.items():
                self.state[param]["step"] = int(source["step"])
                for name in _MOMENTS:
                    self.state[param][name].copy_(source[name])

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for number, group in enumerate(self.param_groups):
            for params in _by_device([param for param in group["params"] if param.grad is not None]):
                self._update(number, params)
        return loss

    @cached_property
    def _blocks(self) -> dict[tuple[int, torch.device, str], Blocks]:
        """By group, device and moment. A pickled optimizer comes back without it, and without `__init__`."""
        return {}

    def _start(self, number: int, params: Sequence[torch.Tensor]) -> None:
        in_blocks = _are_contiguous(params) and not any(map(_is_distributed, params))
        for name in _MOMENTS:
            zeros = (torch.zeros_like(param, dtype=torch.float32) for param in params)
            blocks = self._blocks[number, params[0].device, name] = Blocks()
            for param, moment in zip(params, blocks.zeros(params) if in_blocks else zeros, strict=True):
                self.state[param].update({"step": 0, name: moment})

    def _update(self, number: int, params: list[Any]) -> None:
        """With thousands of small tensors, each pass over them here is a good part of a step."""
        group, grads = self.param_groups[number], [param.grad for param in params]
        is_plain = _are_contiguous(params) and _are_contiguous(grads)
        if not is_plain:
            grads = list(map(_laid_out_like, params, grads))
        states = list(map(self.state.__getitem__, params))
        if not all(states):
            self._start(number, [param for param in params if not self.state[param]])
        moments = [[state[name] for state in states] for name in _MOMENTS]
        known = [self._blocks.get((number, params[0].device, name)) for name in _MOMENTS]
        blocks = [is_plain and each and each.holding(tensors) for each, tensors in zip(known, moments, strict=True)]
        steps = [state["step"] + 1 for state in states]
        _ops.adam_step.default(
            *((params, grads, *blocks) if all(blocks) else _one_by_one(params, grads, states)),
            all(blocks),
            steps[:1] if steps.count(steps[0]) == len(steps) else steps,
            *map(float, (group["lr"], *group["betas"], group["eps"], group["weight_decay"])),
            group["decoupled_weight_decay"],
        )
        for state, step in zip(states, steps, strict=True):
            state["step"] = step
