"""The gate of detail/gate.h, in Python, for an op that has no binary with that one: a device op, or a fallback.

It stands in an op's `__call__`, and passes a call straight to the kernel if nothing would see a trip through torch's
dispatcher. Its text is written for one signature, so that a call with the usual types runs no loop.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from types import CodeType
from typing import Any

import torch

from op_builder.binding.schema import Argument, Signature
from op_builder.live import internals
from op_builder.live.direct import Kernel

# What runs a call on one type of device, and what runs one that needs a gradient.
Route = tuple[Kernel, Kernel | None]

# A function mode would see the look at a tensor's attributes, so that is asked about first. With the
# bytearray on its left, == is a memcmp; a memoryview would compare one byte at a time.
_TEXT = """
def __call__(*args, **kwargs):
    if (
        not function_mode_enabled()
        and (not (included := thread.keys[0]) or not included & harmful_included)
        and not has_callbacks()
        and forward_ad._current_level < 0
        and (entry_as_checked == entry or gate.has_only_own_kernels())
    ):
        if len(args) == {count} and not kwargs:
            [{names}] = args
        elif (values := gate.bound(args, kwargs)) is not None:
            [{names}] = values
        else:
            return dispatch(*args, **kwargs)
        if {conditions}:
            requires_grad = {requires_grad}
        else:
            route, [{names}], requires_grad = gate.admitted([{names}])
        if route:
            if not requires_grad or not is_grad_enabled():
                return route[0]({names})
            if route[1] and not thread.keys[1] & autograd_keys:
                return route[1]({names})
    return dispatch(*args, **kwargs)
"""
_TENSORS = torch.Tensor, torch.nn.Parameter
_EXACT_TYPES = {"int": int, "float": float, "bool": bool, "str": str, "ScalarType": torch.dtype, "Scalar": float}
_MISSING = object()


class _Unsure(Exception):
    """Only the dispatcher can tell what this value means."""


def _plain(base: str, value: Any) -> Any:
    """What is no tensor, as the dispatcher would pass it on."""
    kind = type(value)
    if kind is bool and base in ("bool", "Scalar"):
        return value
    if base in ("int", "float", "Scalar") and issubclass(kind, int) and kind is not bool:
        number = int.__index__(value)
        if -(2**63) <= number < 2**63:
            return float(number) if base == "float" else number
    elif kind is _EXACT_TYPES[base]:
        return value
    raise _Unsure


class _Gate:
    """All but the usual call."""

    def __init__(
        self,
        signature: Signature,
        known: internals.Registrations,
        targets: Mapping[str, Route],
        default: Route | None,
        views: internals.Views,
    ) -> None:
        self._arguments, self._positional, self._default = signature.arguments, signature.positional, default
        self._known, self._watched = known, {key for device in targets for key in internals.watched_keys(device)}
        self._defaults = [(each.name, each.default if each.has_default else _MISSING) for each in self._arguments]
        self.views = views
        self.routes = {keys: route for device, route in targets.items() for keys in internals.plain_key_sets(device)}
        self.entry = self.views.entry(known.entry)
        self.entry_as_checked = bytearray(len(self.entry))

    def has_only_own_kernels(self) -> bool:
        """Registering a kernel changes the op's entry in the dispatcher, so this holds until that changes again."""
        before = bytes(self.entry)
        if any(self.views.kernel(self._known.entry, key) != self._known.kernels.get(key) for key in self._watched):
            return False
        self.entry_as_checked[:] = before
        return True

    def bound(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...] | None:
        """Every argument by position, or None if the call does not fit."""
        rest = self._defaults[len(args) :]
        if len(args) > self._positional or (kwargs and sum(name in kwargs for name, _ in rest) < len(kwargs)):
            return None
        return (*args, *[kwargs.get(name, default) for name, default in rest])

    def _value(self, argument: Argument, wrappers: str, value: Any, tensors: list[tuple[Any, Route | None]]) -> Any:
        if wrappers.endswith("?"):
            return None if value is None else self._value(argument, wrappers[:-1], value, tensors)
        if wrappers:
            if type(value) is not list and not issubclass(type(value), tuple):
                raise _Unsure
            return [self._value(argument, wrappers[:-1], item, tensors) for item in value]
        if not argument.holds_tensors:
            return _plain(argument.base, value)
        if type(value) not in _TENSORS:
            raise _Unsure
        keys = self.views.keys[value._cdata >> 3]
        if keys not in (internals.plain_key_sets("cpu") if argument.on_host else self.routes):
            raise _Unsure
        tensors.append((value, None if argument.on_host else self.routes[keys]))
        return value

    def admitted(self, values: Sequence[Any]) -> tuple[Route | None, Sequence[Any], bool]:
        """The route, if there is one; the values to pass on; and whether a tensor requires a gradient."""
        tensors: list[tuple[Any, Route | None]] = []
        try:
            pairs = zip(self._arguments, values, strict=True)
            values = [self._value(each, each.wrappers, value, tensors) for each, value in pairs]
        except _Unsure:
            return None, values, False
        routes = [route for _, route in tensors if route]
        first = routes[0] if routes else self._default
        is_one_device = all(route is first for route in routes)
        return first if is_one_device else None, values, any(tensor.requires_grad for tensor, _ in tensors)


def _condition(argument: Argument, name: str, sets_route: bool) -> str:
    """That the value can be passed on as it is."""
    route = f"routes.get(keys[{name}._cdata >> 3])"
    if "[" in argument.wrappers or argument.on_host:
        usual = "False"
    elif argument.holds_tensors:
        is_plain = f"(route := {route})" if sets_route else f"{route} is route"
        usual = f"(type({name}) is Tensor or type({name}) is Parameter) and {is_plain}"
    else:
        usual = f"type({name}) is {_EXACT_TYPES[argument.base].__name__}"
        if argument.base == "int":
            usual += f" and {-(2**63)} <= {name} < {2**63}"
    return f"({name} is None or {usual})" if argument.wrappers.endswith("?") else usual


@cache
def _compiled(arguments: tuple[Argument, ...]) -> CodeType:
    named = {f"value{index}": each for index, each in enumerate(arguments)}
    tensors = [name for name, each in named.items() if each.holds_tensors]
    first = next((name for name in tensors if not named[name].wrappers and not named[name].on_host), None)
    conditions = ["False"]
    if first:
        others = (_condition(each, name, False) for name, each in named.items() if name != first)
        conditions = [_condition(named[first], first, True), *others]
    gradients = [f"{name} is not None and " if named[name].wrappers else "" for name in tensors]
    text = _TEXT.format(
        count=-1 if any(each.keyword_only for each in arguments) else len(arguments),
        names=", ".join(named),
        conditions=" and ".join(conditions),
        requires_grad=" or ".join(map("{}{}.requires_grad".format, gradients, tensors)) or "False",
    )
    return compile(text, "<a gate by op-builder>", "exec")


def gate(
    signature: Signature,
    known: internals.Registrations,
    targets: Mapping[str, Route],
    without_tensors: str,
    dispatch: Kernel,
) -> Kernel:
    """Takes what `direct.gate` takes. Gives `dispatch` itself where torch's internals are not as expected."""
    if not (views := internals.views()):
        return dispatch
    state = _Gate(signature, known, targets, targets.get(without_tensors), views)
    names: dict[str, Any] = {
        **views._asdict(),
        "gate": state,
        "routes": state.routes,
        "entry": state.entry,
        "entry_as_checked": state.entry_as_checked,
        "dispatch": dispatch,
        "Tensor": torch.Tensor,
        "Parameter": torch.nn.Parameter,
        "dtype": torch.dtype,
        "forward_ad": torch.autograd.forward_ad,
        "is_grad_enabled": torch.is_grad_enabled,
    }
    exec(_compiled(tuple(each._replace(default=None) for each in signature.arguments)), names)
    return internals.hide_from_dynamo(names["__call__"])
