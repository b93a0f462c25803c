"""Schemas of kernel ops, parsed by torch and narrowed to what can cross the stable ABI."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

from op_builder.accelerator import runtime
from op_builder.errors import OpBuilderError, Unavailable
from op_builder.record import Record

# Each type of a schema, as torch prints it once parsed, with its spelling in a schema, in C++ and in Python.
TYPES = {
    "Tensor": ("Tensor", "op_builder::TensorView", "torch.Tensor"),
    "Optional[Tensor]": ("Tensor?", "std::optional<op_builder::TensorView>", "torch.Tensor | None"),
    "List[Tensor]": ("Tensor[]", "op_builder::Span<op_builder::TensorView>", "Sequence[torch.Tensor]"),
    # With SymInt, torch.compile does not recompile for each value.
    "int": ("SymInt", "int64_t", "int"),
    "Optional[int]": ("SymInt?", "std::optional<int64_t>", "int | None"),
    "List[int]": ("SymInt[]", "op_builder::Span<int64_t>", "Sequence[int]"),
    "float": ("float", "double", "float"),
    "Optional[float]": ("float?", "std::optional<double>", "float | None"),
    "bool": ("bool", "bool", "bool"),
    "Optional[bool]": ("bool?", "std::optional<bool>", "bool | None"),
}
_REAL_TYPES = {"Tensor", "int", "SymInt", "float", "bool"}


class Argument(Record):
    name: str
    type: str
    mutated: bool = False
    keyword_only: bool = False
    has_default: bool = False
    default: Any = None

    @property
    def holds_tensors(self) -> bool:
        return "Tensor" in self.type

    def declaration(self, position: int) -> str:
        spelling = TYPES[self.type][0]
        if self.mutated:
            spelling = spelling.replace("Tensor", f"Tensor(a{position}!)")
        return f"{spelling} {self.name}" + (f"={self.default}" if self.has_default else "")


class Signature(Record):
    name: str
    arguments: tuple[Argument, ...]
    results: int

    def schema(self) -> str:
        words = [argument.declaration(position) for position, argument in enumerate(self.arguments)]
        if (positional := self.positional) < len(words):
            words.insert(positional, "*")
        results = "Tensor" if self.results == 1 else f"({', '.join(['Tensor'] * self.results)})"
        return f"{self.name}({', '.join(words)}) -> {results}"

    @property
    def positional(self) -> int:
        return sum(not argument.keyword_only for argument in self.arguments)

    def native(self) -> Signature:
        """The op that the binary serves. If this one has results, that one writes them into trailing arguments."""
        if not self.results:
            return self
        plain = [Argument(argument.name, argument.type, argument.mutated) for argument in self.arguments]
        outputs = [Argument(f"result_{index}", "Tensor", True) for index in range(self.results)]
        return Signature(f"_{self.name}_into", (*plain, *outputs), 0)

    def values(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        """All arguments by position. The dispatcher leaves out those that have their default value."""
        return (*args, *(kwargs.get(each.name, each.default) for each in self.arguments[len(args) :]))

    def call(self, function: Callable[..., Any], values: tuple[Any, ...]) -> Any:
        """The reverse of `values`."""
        split = self.positional
        keywords = {each.name: value for each, value in zip(self.arguments[split:], values[split:], strict=True)}
        return function(*values[:split], **keywords)


def require_stable_abi(name: str, kind: str) -> None:
    if runtime.numbers(runtime.torch_minor()) < runtime.numbers(runtime.STABLE_SINCE):
        raise Unavailable(
            f"{name!r} is a {kind} op, which needs torch {runtime.STABLE_SINCE} or newer; this is torch "
            f"{runtime.torch_version()}. Upgrade torch. ATen ops work from torch 2.8."
        )


@cache
def _parse(text: str) -> Signature:
    def refuse(problem: str) -> OpBuilderError:
        return OpBuilderError(f"bad schema {text!r}: {problem}")

    try:
        parsed = runtime.torch()._C.parse_schema(text.strip())
    except (RuntimeError, ValueError, IndexError) as error:
        example = "axpy(Tensor(a!) y, Tensor x, float a) -> ()"
        raise refuse(f"{str(error).strip().splitlines()[0].rstrip(':.')}. A schema looks like {example!r}.") from None
    if parsed.overload_name or "::" in parsed.name:
        raise refuse("give a plain name. The namespace comes from NAMESPACE, and kernel ops have no overloads.")
    arguments = []
    for each in parsed.arguments:
        real = str(each.real_type).rpartition("[")[2].rstrip("]")
        if str(each.type) not in TYPES or real not in _REAL_TYPES:
            allowed = ", ".join(spelling.replace("SymInt", "int") for spelling, _, _ in TYPES.values())
            raise refuse(f"{each.name} has type {each.real_type}. A kernel op takes {allowed}.")
        mutated = bool(each.alias_info and each.alias_info.is_write)
        if each.alias_info and not (mutated and "Tensor" in str(each.type)):
            raise refuse(f"{each.name} has an alias mark. Only a tensor that the op writes takes one: Tensor(a!).")
        default = each.default_value if each.has_default_value() else None
        arguments.append(
            Argument(each.name, str(each.type), mutated, each.kwarg_only, each.has_default_value(), default)
        )
    if any(str(result.type) != "Tensor" or result.alias_info for result in parsed.returns):
        raise refuse("a kernel op returns () or new tensors.")
    if not any(argument.holds_tensors for argument in arguments):
        raise refuse("a kernel op needs a tensor argument, which decides where it runs.")
    signature = Signature(parsed.name, tuple(arguments), len(parsed.returns))
    if len({each.name for each in signature.native().arguments}) < len(signature.native().arguments):
        raise refuse("two arguments have one name.")
    return signature


def parse(schemas: Iterable[str]) -> list[Signature]:
    signatures = [_parse(text) for text in schemas]
    names = [signature.name for signature in signatures]
    if twice := [name for name in names if names.count(name) > 1]:
        raise OpBuilderError(f"two schemas are named {twice[0]!r}. Give each op a name of its own.")
    return signatures
