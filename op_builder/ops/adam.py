"""Adam and AdamW over many tensors at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from op_builder.ops.bundled import Bundled, OnCPU, OnGPU, OnSYCL, register

_MOMENTS = ("exp_avg", "exp_avg_sq")


class _Adam(Bundled):
    NAME = FOLDER = "fused_adam"
    BUILD_VAR = "OP_BUILDER_BUILD_FUSED_ADAM"

    def schemas(self) -> Iterable[str]:
        return [
            "adam_step(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] exp_avgs, Tensor(c!)[] exp_avg_sqs, "
            "int[] steps, float lr, float beta1, float beta2, float eps, float weight_decay, bool decoupled) -> ()"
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


def _laid_out_like(param: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    if grad.layout != torch.strided:
        raise RuntimeError("FusedAdam does not take sparse gradients. Use torch.optim.SparseAdam for those parameters.")
    return grad if grad.stride() == param.stride() else torch.empty_like(param).copy_(grad)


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
        # torch has cast the moments to each parameter's dtype, so they are taken from the source again.
        saved, own = (chain(*(g["params"] for g in gs)) for gs in (state_dict["param_groups"], self.param_groups))
        for index, param in zip(saved, own, strict=True):
            if state := self.state.get(param):
                source = state_dict["state"].get(index, state)
                state["step"] = int(state["step"])
                state.update(
                    {name: torch.empty_like(param, dtype=torch.float32).copy_(source[name]) for name in _MOMENTS}
                )

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            for params, grads, states in self._by_device(group):
                steps = [state["step"] + 1 for state in states]
                means, squares = ([state[name] for state in states] for name in _MOMENTS)
                rates = map(float, (group["lr"], *group["betas"], group["eps"], group["weight_decay"]))
                _ops.adam_step.default(params, grads, means, squares, steps, *rates, group["decoupled_weight_decay"])
                for state, step in zip(states, steps, strict=True):
                    state["step"] = step
        return loss

    def _by_device(self, group: dict[str, Any]) -> Iterable[tuple[list[Any], list[Any], list[Any]]]:
        """(parameters, gradients, states). With thousands of small tensors, this loop is much of a step."""
        found: dict[int, tuple[list[Any], list[Any], list[Any]]] = {}
        all_states, current = self.state, None
        for param in group["params"]:
            if (grad := param.grad) is None:
                continue
            if not (param.is_contiguous() and grad.is_contiguous()):
                grad = _laid_out_like(param, grad)
            if not (state := all_states[param]):
                state.update({name: torch.zeros_like(param, dtype=torch.float32) for name in _MOMENTS}, step=0)
            if (device := param.get_device()) != current:
                current, (params, grads, states) = device, found.setdefault(device, ([], [], []))
            params.append(param)
            grads.append(grad)
            states.append(state)
        return found.values()
