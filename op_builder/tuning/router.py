"""Serving a tuned op: picking a variant for each call, and measuring when that is wanted."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from op_builder import console, files, options
from op_builder.binding.autograd import Kernel, tensors_in
from op_builder.binding.operator import Operator
from op_builder.builders import serving
from op_builder.builders.base import OpBuilder
from op_builder.errors import CompileError, OpBuilderError, Unavailable
from op_builder.store import locks
from op_builder.tuning import features, heuristic, tables
from op_builder.tuning.features import Context
from op_builder.tuning.space import Space, variant
from op_builder.tuning.tables import Table

_REMEMBERED_SHAPES = 65536
# For `explain`: what each bucket that this process has called came to, by builder class.
DECISIONS: dict[type, dict[str, str]] = {}


def _is_recording(device: torch.device) -> bool:
    """Whether the call is being traced or captured, which measuring would become part of."""
    is_capturing = getattr(torch.get_device_module(device), "is_current_stream_capturing", lambda: False)
    tracing = torch.fx._symbolic_trace
    is_fx_tracing = getattr(tracing, "_get_is_fx_tracing", tracing.is_fx_tracing)
    return bool(torch.compiler.is_compiling() or is_fx_tracing() or is_capturing())


class Router:
    def __init__(self, space: Space, builder: OpBuilder, operator: Operator, content: str) -> None:
        self.space, self.builder, self.operator, self.content = space, builder, operator, content
        self._count = len(operator.signature.arguments)
        types = [argument.type for argument in operator.native.arguments]
        self._tensor = types.index("Tensor") if "Tensor" in types else None
        self._seen: dict[tuple[object, ...], Kernel] = {}
        self._options = options._changes
        self._kernels: dict[str, Kernel | OpBuilderError] = {}
        self._measured: dict[tuple[torch.device, str], str] = {}
        self._tables = tables.read_all(builder)

    def __call__(self, *values: Any) -> None:
        self.select(values)(*values)

    def select(self, values: Sequence[Any]) -> Kernel:
        """Every call passes through here, so a shape seen before costs its features and one lookup."""
        found = self.space.features(*values[: self._count])
        tensor = tensors_in(values)[0] if self._tensor is None else values[self._tensor]
        key = (tensor.get_device(), *found.values())
        kernel = self._seen.get(key)
        if kernel is None or self._options != options._changes:
            if self._options != options._changes or len(self._seen) > _REMEMBERED_SHAPES:
                self._seen, self._options = {}, options._changes
            choice, is_final = self._decide(values, features.context_of(found), tensor.device)
            kernel = self._usable(choice)
            if is_final:
                self._seen[key] = kernel
        return kernel

    def _decide(self, values: Sequence[Any], context: Context, device: torch.device) -> tuple[str, bool]:
        """The choice, and whether it holds for later calls too."""
        choice, origin = self.known(context, device)
        asked = options.autotune
        if origin == "stored winner" or not (asked or (asked is None and self.space.automatic and origin == "default")):
            return self._noted(context, choice, origin), True
        if _is_recording(device):
            return self._noted(context, choice, origin), False
        with locks.held(files.key_of(self.content, features.bucket(context)), f"tuning {self.space.op}"):
            self._tables = tables.read_all(self.builder)  # another process may have measured it meanwhile
            if self.known(context, device)[1] != "stored winner":
                console.say(f"tuning {self.space.op} for {features.bucket(context)}")
                self.measure(values, context)
        return self._noted(context, *self.known(context, device)), True

    def _noted(self, context: Context, choice: str, origin: str) -> str:
        decisions = DECISIONS.setdefault(type(self.builder), {})
        decisions[features.bucket(context)] = f"{origin}: {choice}"
        return choice

    def hardware(self, device: torch.device) -> dict[str, Any]:
        return self.builder._accelerator().hardware(device)

    def known(self, context: Context, device: torch.device) -> tuple[str, str]:
        """The choice without measuring, and where it comes from."""
        space, bucket = self.space, features.bucket(context)
        if (device, bucket) in self._measured:
            return self._measured[device, bucket], "stored winner"
        own = [table for table in self._tables.values() if table["name"] == space.op]
        here = self.hardware(device) if own else {}
        for table in own:
            if table.get("content") == self.content and table["hardware"] == here:
                choice = table["winners"].get(bucket, {}).get("choice")
                if choice in space.choices:
                    return choice, "stored winner"
        learned = [table for table in own if "tree" in table and fits(table, space, here)]
        if learned:
            context = features.extended(context, space.derived)
            if (not space.precondition or space.precondition(context)) and (
                choice := heuristic.predict(learned[0], context)
            ):
                return choice, "learned heuristic"
        return space.default, "default"

    def _variant(self, choice: str) -> OpBuilder:
        return variant(self.builder, choice, f"{self.operator.namespace}_variant")

    def _load(self, choice: str) -> Kernel | OpBuilderError:
        if choice not in self._kernels:
            try:
                loaded = serving.load_kernels(self._variant(choice), takes_shipped=True)
                self._kernels[choice] = next(op for op in loaded if op.signature.name == self.space.op).call_native._op
            except (Unavailable, CompileError) as error:
                self._kernels[choice] = error
        return self._kernels[choice]

    def _usable(self, choice: str) -> Kernel:
        kernel = self._load(choice)
        if not isinstance(kernel, OpBuilderError):
            return kernel
        if choice == self.space.default:
            raise self._kernels.pop(choice)  # type: ignore[misc]
        console.warn_once(f"{self.space.op} uses its default in place of {choice}: {kernel}")
        return self._usable(self.space.default)

    def _build_all(self) -> None:
        from op_builder.builders import parallel

        missing = [choice for choice in self.space.choices if choice not in self._kernels]
        built = parallel.run_all(f"building {self.space.op}", [self._variant(choice).build for choice in missing])
        for choice, future in zip(missing, built, strict=True):
            try:
                future.result()
            except (Unavailable, CompileError) as error:
                self._kernels[choice] = error

    def measure(self, values: Sequence[Any], context: Context) -> Mapping[str, float]:
        """Time every variant and store the winner. A dropped variant's time is infinite."""
        from op_builder.tuning.measure import Trial

        self._build_all()
        space, device = self.space, tensors_in(values)[0].device
        reference = self.operator.as_kernel(space.reference) if space.reference else self._usable(space.default)
        times, dropped = dict.fromkeys(space.choices, math.inf), {}
        with torch.no_grad():
            trial = Trial(self.operator.signature, values, reference, space.tolerance)
            for choice in space.choices:
                kernel = self._load(choice)
                try:
                    times[choice] = trial.milliseconds(
                        partial(_raise, kernel) if isinstance(kernel, Exception) else kernel
                    )
                except RuntimeError as error:
                    dropped[choice] = str(error).partition("\n")[0]
        if len(dropped) == len(times):
            reasons = "".join(f"\n  {choice}: {reason}" for choice, reason in dropped.items())
            raise OpBuilderError(f"no variant of {space.op} works for {context}:{reasons}")
        best, bucket = min(times, key=times.__getitem__), features.bucket(context)
        self._measured[device, bucket] = best
        head = {"name": space.op, "backend": self.builder._accelerator().name, "content": self.content}
        result = {"choice": best, "milliseconds": times[best], "dropped": dropped}
        tables.add_winner(self.builder, {**head, "hardware": self.hardware(device)}, bucket, result)
        return times


def _raise(error: Exception, *values: Any) -> None:
    raise error


def fits(learned: Table, space: Space, hardware: Mapping[str, Any]) -> bool:
    is_for_space = heuristic.choices(learned["tree"]) <= set(space.choices)
    return is_for_space and heuristic.same_kind_of_hardware(learned["hardware"], hardware)
