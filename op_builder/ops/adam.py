"""Adam and AdamW over many tensors at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import groupby
from operator import attrgetter, is_, itemgetter
from types import NoneType
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import ParamsT

from op_builder.live import internals
from op_builder.ops import adam_state
from op_builder.ops.adam_state import Group, State
from op_builder.ops.bundled import Bundled, OnCPU, OnGPU, OnSYCL, register
from op_builder.ops.memory import check_storage, shard

if TYPE_CHECKING:
    from torch.distributed.checkpoint.planner import LoadPlanner


class _Adam(Bundled):
    NAME = "fused_adam"

    def schemas(self) -> Iterable[str]:
        # The steps so far are in one of two lists, and the op advances only those on the host. `numbers` are lr, the
        # betas, eps and weight_decay; a tensor in `in_memory` stands for one of the first three. The result is False,
        # and nothing has changed, if the kernel does not take a dtype or a layout, or a parameter shares its memory.
        return [
            "adam_step(Tensor(strided!)[] params, Tensor(strided)[] grads, Tensor(strided!)[] exp_avgs, "
            "Tensor(strided!)[] exp_avg_sqs, Tensor(strided!)[] max_exp_avg_sqs, Tensor(cpu!)[] host_steps, "
            "Tensor[] device_steps, Tensor?[] in_memory, float[] numbers, bool decoupled, bool maximize) -> bool"
        ]

    def fake(self, op: str, *args: Any) -> bool:
        return True


class AdamCPU(_Adam, OnCPU):
    pass


class AdamGPU(_Adam, OnGPU):
    pass


class AdamSYCL(_Adam, OnSYCL):
    pass


_ops = register(AdamCPU(), AdamGPU(), AdamSYCL())

# Parameters in one call, which fill a GPU's launches. So few stay in the CPU's cache from one pass to the next.
_BATCH = 236
# Parameters, gradients, steps, and each of the three moments.
Lists = list[list[torch.Tensor]]


def _is_capturing() -> bool:
    gpus = (each for each in (torch.cuda, torch.xpu) if each.is_initialized())
    return any(hasattr(each, "is_current_stream_capturing") and each.is_current_stream_capturing() for each in gpus)


def _with_rest(beta: torch.Tensor) -> torch.Tensor:
    """Beta and 1 - beta. Rounded to float32 first, a beta near 1 would leave little or nothing of the second."""
    wide = beta if beta.dtype == torch.float64 else beta.float()
    return torch.stack([wide, 1 - wide]).float()


def _run_kernel(group: Group, lists: Lists) -> bool:
    params, grads, steps, *moments = lists
    rates, device = (group["lr"], *group["betas"]), params[0].device
    lr, *betas = (each if torch.is_tensor(each) and each.device == device else None for each in rates)
    in_memory = [None if lr is None else lr.float(), *(None if each is None else _with_rest(each) for each in betas)]
    numbers = [float(rate) if tensor is None else 0.0 for rate, tensor in zip(rates, in_memory, strict=True)]
    numbers += float(group["eps"]), float(group["weight_decay"])
    by_place = ([], steps) if group["capturable"] else (steps, [])
    modes = bool(group["decoupled_weight_decay"]), bool(group["maximize"])
    is_done: bool = _ops.adam_step(params, grads, *moments, *by_place, in_memory, numbers, *modes)
    if is_done and group["capturable"]:
        torch._foreach_add_(steps, 1)
    return is_done


def _run_torch(group: Group, lists: Lists) -> None:
    """The kernel's rule in plain ops. Like the kernel, it reads no number back from a GPU."""
    lr, beta1, beta2 = (each.squeeze() if torch.is_tensor(each) else each for each in (group["lr"], *group["betas"]))
    for row in zip(*filter(None, lists), strict=True):
        param, grad, step, mean, square, *largest = (torch.view_as_real(x) if x.is_complex() else x for x in row)
        count, grad = step.add_(1).squeeze().double(), -grad if group["maximize"] else grad
        if group["decoupled_weight_decay"]:
            param.mul_(1 - lr * group["weight_decay"])
        elif group["weight_decay"]:
            grad = grad + group["weight_decay"] * param
        mean.mul_(beta1).add_((1 - beta1) * grad)
        square.mul_(beta2).add_((1 - beta2) * grad * grad)
        if largest:
            square = torch.maximum(largest[0], square, out=largest[0])
        param.sub_(lr / (1 - beta1**count) * mean / ((square / (1 - beta2**count)).sqrt() + group["eps"]))


def _is_in_place(group: Group, lists: Lists) -> bool:
    """Whether the parameters share a device, and each step is a tensor where the kernel wants it."""
    params, _, steps, *_ = lists
    wanted = params[0].device if group["capturable"] else torch.device("cpu")
    return all(each.device == params[0].device for each in params) and all(
        torch.is_tensor(each) and each.device == wanted for each in steps
    )


def _run_usual(group: Group, params: list[Any], grads: list[Any], states: list[State]) -> bool:
    """False, with nothing changed, unless each state is complete and the kernel takes it as it is."""
    try:
        found = [list(map(itemgetter(name), states)) for name in ("step", *adam_state.moments_of(group))]
    except KeyError:
        return False
    lists = [params, grads, *found] if group["amsgrad"] else [params, grads, *found, []]
    try:
        return _run_kernel(group, lists)
    except RuntimeError:
        # The op checks devices before it runs, and far sooner than a pass over the lists here would.
        if _is_in_place(group, lists):
            raise
        return False


def _run_in_order(group: Group, lists: Lists) -> None:
    """Halves the lists until the kernel takes them. So tied parameters get their updates one after another."""
    if _run_kernel(group, lists):
        return
    if middle := len(lists[0]) // 2:
        _run_in_order(group, [each[:middle] for each in lists])
        _run_in_order(group, [each[middle:] for each in lists])
        return
    (param,), *rest = lists
    dense = param.clone()  # it has gaps, or shares memory with its gradient
    if not _run_kernel(group, [[dense], *rest]):
        raise RuntimeError("FusedAdam: a parameter is not laid out as its gradient and its moments are.")
    param.copy_(dense)


def _row(group: Group, param: Any, state: State, is_capturing: bool) -> list[torch.Tensor]:
    """A parameter's tensors, in the order of `Lists`. Starts or converts its state, and takes a DTensor's shards."""
    if param.grad.layout != torch.strided:
        raise RuntimeError("FusedAdam does not take sparse gradients. Use torch.optim.SparseAdam for those.")
    check_storage("FusedAdam: a parameter", param)
    is_ready = torch.is_tensor(step := state.get("step")) and step.device == param.device
    found = adam_state.conformed(param, state, group) if is_ready or not is_capturing else {}
    if is_capturing and (not is_ready or any(each is not state.get(name) for name, each in found.items())):
        raise RuntimeError("FusedAdam needs one step before a capture, or each replay would reset its state.")
    # A gradient of another dtype is not rounded to the parameter's.
    dtype = param.dtype if param.grad.dtype == param.dtype else found["exp_avg"].dtype
    grad = adam_state.laid_out_like(param, param.grad, dtype, "gradient").resolve_conj()
    state.update(found)
    return list(map(shard, [param, grad, state["step"], *map(state.get, adam_state.moments_of(group))]))


def _has_kernel(row: list[torch.Tensor]) -> bool:
    """A subclass would run the op for each tensor that it wraps, and each run would count a step."""
    return row[0].dtype in adam_state.KERNEL_DTYPES and internals.has_own_memory(row[0])


def _update_any(group: Group, params: list[Any], states: list[State]) -> None:
    """Whatever the parameters and their states are like. Plain ops serve what has no kernel."""
    is_capturing = _is_capturing()
    rows = [_row(group, param, state, is_capturing) for param, state in zip(params, states, strict=True)]
    for has_kernel, alike in groupby(rows, _has_kernel):
        lists = list(map(list, zip(*alike, strict=True)))
        (_run_in_order if has_kernel else _run_torch)(group, lists if group["amsgrad"] else [*lists, []])
    torch.autograd.graph.increment_version(params)  # a write to a shard does not reach its DTensor's version


class FusedAdam(torch.optim.Optimizer):
    """Stands in for `torch.optim.AdamW`, or with `adamw_mode=False` for `torch.optim.Adam`.

    The moments of 16-bit parameters are float32: in 16 bits the second one underflows or stops decaying. `foreach` and
    `fused` are only stored.

    >>> optimizer = FusedAdam(model.parameters(), lr=3e-4)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        adamw_mode: bool = True,
    ) -> None:
        numbers = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        rule = {"amsgrad": amsgrad, "maximize": maximize, "decoupled_weight_decay": adamw_mode}
        manner = {"foreach": foreach, "capturable": capturable, "differentiable": differentiable, "fused": fused}
        super().__init__(params, {**numbers, **rule, **manner})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in (self.defaults, *self.param_groups):  # a pickle of the first release lacks these
            group.update({name: value for name, value in adam_state.LATER_SETTINGS.items() if name not in group})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):  # torch refuses all else
            adam_state.check_mode(param_group)
            adam_state.check_mode(whole := {**self.defaults, **param_group})
            adam_state.check_numbers(whole)
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        copies: dict[torch.Tensor, State] = {}

        def take_out(_: object, checkpoint: dict[str, Any]) -> dict[str, Any]:
            rest, found = adam_state.read_checkpoint(checkpoint, self.param_groups)
            copies.update(found)
            return rest

        def put_back(_: object) -> None:
            for param, state in copies.items():
                self.state[param].update(state)

        # As the innermost hooks, these see what the user's hooks made of a checkpoint, and those see the whole state.
        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)

    @staticmethod
    def load_planner() -> LoadPlanner:
        """For `torch.distributed.checkpoint.load`, to read a folder that the first FusedAdam wrote.

        >>> checkpoint.load(state, checkpoint_id=folder, planner=FusedAdam.load_planner())
        """
        from op_builder.ops.adam_planner import Planner  # torch's module is slow to import

        return Planner()

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update_groups()
        return loss

    # One kernel leaves torch.compile nothing to fuse, and untraced, a new lr costs no recompile.
    @internals.untraced
    def _update_groups(self) -> None:
        is_capturing = _is_capturing()
        for group in self.param_groups:
            adam_state.check_mode(group)
            for rate in (group["lr"], *group["betas"]):
                check_storage("FusedAdam: lr or a beta", rate)
            if is_capturing and (not group["capturable"] or any(param.is_cpu for param in group["params"])):
                raise RuntimeError("to capture FusedAdam in a graph, pass capturable=True and keep it on the GPU.")
        # A tensor's hash is slow, and the states usually lie in the order of the parameters.
        owners, held, done = list(self.state), list(self.state.values()), 0
        for group in self.param_groups:
            for first in range(0, len(group["params"]), _BATCH):
                params = group["params"][first : first + _BATCH]
                span, done = slice(done, done + len(params)), done + len(params)
                is_in_order = done <= len(owners) and all(map(is_, params, owners[span]))
                self._update(group, params, held[span] if is_in_order else None)

    def _update(self, group: Group, params: list[torch.Tensor], states: list[State] | None) -> None:
        """With thousands of small tensors, each pass over them here is a good part of a step."""
        grads = list(map(attrgetter("grad"), params))
        kinds = set(map(type, grads))
        if NoneType in kinds:
            params, states = [param for param, grad in zip(params, grads, strict=True) if grad is not None], None
            grads = [grad for grad in grads if grad is not None]
        if not params:
            return
        states = states or list(map(self.state.__getitem__, params))
        may_be_usual = kinds <= {torch.Tensor, NoneType} and params[0].device == params[-1].device
        if may_be_usual and _run_usual(group, params, grads, states):
            return
        devices = {param.device for param in params}
        if len(devices) == 1:
            _update_any(group, params, states)
            return
        for device in devices:
            self._update(group, [param for param in params if param.device == device], None)
