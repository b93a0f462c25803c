"""Schemas of kernel ops, parsed by torch."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

from op_builder.accelerator import runtime
from op_builder.errors import OpBuilderError, Unavailable
from op_builder.record import Record


class Base(Record):
    """A type without the `?` and `[]` that may follow it, in each of its spellings."""

    schema: str
    argument: str
    result: str
    python: str
    # Its letter in the gate of a direct call. Without one, the op always goes through the dispatcher.
    letter: str


BASES = {
    "Tensor": Base("Tensor", "op_builder::TensorView", "op_builder::Tensor", "torch.Tensor", "T"),
    # With SymInt, torch.compile does not recompile for each value.
    "int": Base("SymInt", "int64_t", "int64_t", "int", "i"),
    "float": Base("float", "double", "double", "float", "f"),
    "bool": Base("bool", "bool", "bool", "bool", "b"),
    "str": Base("str", "std::string_view", "std::string", "str", "s"),
    "ScalarType": Base("ScalarType", "op_builder::DType", "op_builder::DType", "torch.dtype", "d"),
    "Scalar": Base("Scalar", "op_builder::Scalar", "op_builder::Scalar", "complex", "S"),
    "Device": Base("Device", "op_builder::Device", "op_builder::Device", "torch.device", ""),
}
_SYNONYMS = {"SymInt": "int", "SymBool": "bool", "SymFloat": "float", "number": "Scalar"}
# By torch's code, the dtypes that a schema can have as a default.
_DTYPES = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool - - - bfloat16"
_ON_HOST = r"Tensor\(cpu(!?)\)((?:\?|\[\])*\s+(\w+))"
_USE_STABLE = "Write it as a stable op (STABLE_ABI = True) or an ATen op, which register their own schemas."


class Argument(Record):
    """Also a result, whose name is empty unless it is an argument that the op wrote."""

    name: str
    base: str
    # From the inside out: "?[" is `Tensor?[]`, a list of optionals.
    wrappers: str = ""
    mutated: bool = False
    keyword_only: bool = False
    has_default: bool = False
    default: Any = None
    # The schema says `Tensor(cpu)`: it is on the CPU wherever the op runs.
    on_host: bool = False

    @property
    def holds_tensors(self) -> bool:
        return self.base == "Tensor"

    @property
    def holds_tensor_list(self) -> bool:
        return self.holds_tensors and "[" in self.wrappers

    def spelling(self, alias: int) -> str:
        mark = f"(a{alias}!)" if self.mutated else ""
        return f"{BASES[self.base].schema}{mark}{self.wrappers.replace('[', '[]')}"


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, runtime.torch().dtype):
        return str(_DTYPES.split().index(str(value).removeprefix("torch.")))
    if value is None or isinstance(value, (int, float, complex)):
        return repr(value)
    return '"' + re.sub(r'["\\]', r"\\\g<0>", str(value)).replace("\n", r"\n") + '"'


class Signature(Record):
    # With its overload, as in `scale.out`.
    name: str
    arguments: tuple[Argument, ...]
    results: tuple[Argument, ...]

    def schema(self) -> str:
        words = [
            f"{each.spelling(index)} {each.name}" + (f"={_literal(each.default)}" if each.has_default else "")
            for index, each in enumerate(self.arguments)
        ]
        if (positional := self.positional) < len(words):
            words.insert(positional, "*")
        results = ", ".join(each.spelling(self.position(each.name) if each.name else 0) for each in self.results)
        return f"{self.name}({', '.join(words)}) -> {results if len(self.results) == 1 else f'({results})'}"

    def position(self, name: str) -> int:
        return [each.name for each in self.arguments].index(name)

    @property
    def function(self) -> str:
        """Its name in C++."""
        return self.name.replace(".", "_")

    @property
    def positional(self) -> int:
        return sum(not argument.keyword_only for argument in self.arguments)

    @property
    def writes(self) -> bool:
        return any(argument.mutated for argument in self.arguments)

    @property
    def new_results(self) -> tuple[Argument, ...]:
        """Those that are not written arguments."""
        return tuple(result for result in self.results if not result.name)

    @property
    def is_fillable(self) -> bool:
        """Whether `outputs()` could allocate its results."""
        return bool(self.new_results) and all(each.holds_tensors and not each.wrappers for each in self.new_results)

    @property
    def can_be_direct(self) -> bool:
        return all(BASES[each.base].letter for each in (*self.arguments, *self.results))

    @property
    def without_aliases(self) -> Signature | None:
        """For an op that returns an argument, the twin that does not. Compiled graphs call that one."""
        if len(self.new_results) == len(self.results):
            return None
        return self._replace(name=f"_{self.function}_writes", results=self.new_results)

    def native(self, fills: bool) -> Signature:
        """As the C++ function has it. One that `fills` takes its results as further arguments."""
        plain = [each._replace(keyword_only=False, has_default=False, default=None) for each in self.arguments]
        if not fills:
            return Signature(self.function, tuple(plain), self.new_results)
        filled = [Argument(f"result_{index}", "Tensor", mutated=True) for index in range(len(self.new_results))]
        return Signature(self.function, (*plain, *filled), ())

    def values(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        """All arguments by position. The dispatcher leaves out those that have their default value."""
        if len(args) == len(self.arguments):
            return args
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


def _typed(parsed: Any, what: str) -> Argument:
    *outer, base = str(parsed.real_type).rstrip("]").split("[")
    base = _SYNONYMS.get(base, base)
    if base not in BASES or not set(outer) <= {"List", "Optional"}:
        raise ValueError(f"{what} has type {parsed.real_type}, which a kernel op cannot take. {_USE_STABLE}")
    mutated = bool(parsed.alias_info and parsed.alias_info.is_write)
    if parsed.alias_info and not (mutated and base == "Tensor"):
        raise ValueError(f"{what} has an alias mark. Only a tensor that the op writes takes one: Tensor(a!).")
    return Argument("", base, "".join("[" if each == "List" else "?" for each in reversed(outer)), mutated)


def _argument(parsed: Any, on_host: set[str]) -> Argument:
    typed = _typed(parsed, parsed.name)
    default = parsed.default_value if parsed.has_default_value() else None
    if typed.base == "ScalarType" and isinstance(default, int):
        default = getattr(runtime.torch(), _DTYPES.split()[default])
    return typed._replace(
        name=parsed.name,
        keyword_only=parsed.kwarg_only,
        has_default=parsed.has_default_value(),
        default=default,
        on_host=parsed.name in on_host,
    )


def _result(parsed: Any, arguments: Iterable[Any]) -> Argument:
    typed = _typed(parsed, "a result")
    if not typed.mutated:
        return typed
    marks = parsed.alias_info.before_set
    same = [each for each in arguments if each.alias_info and each.alias_info.before_set == marks]
    if typed.wrappers or len(same) != 1 or str(same[0].type) != "Tensor":
        raise ValueError("a result that is marked Tensor(a!) must be the one argument that has that mark.")
    return typed._replace(name=same[0].name)


def _signature(text: str) -> Signature:
    if "__torch__." in text:
        raise ValueError(f"a kernel op cannot take a custom class. Pass an integer handle. {_USE_STABLE}")
    on_host = {match[3] for match in re.finditer(_ON_HOST, text)} if "(cpu" in text else set()
    try:
        parsed = runtime.torch()._C.parse_schema((re.sub(_ON_HOST, r"Tensor\1\2", text) if on_host else text).strip())
    except (RuntimeError, ValueError, IndexError) as error:
        problem = str(error).strip().splitlines()[0].rstrip(":.")
        raise ValueError(f"{problem}. A schema looks like 'axpy(Tensor(a!) y, Tensor x, float a) -> ()'.") from None
    if "::" in parsed.name:
        raise ValueError("give a plain name. The namespace comes from NAMESPACE.")
    signature = Signature(
        f"{parsed.name}.{parsed.overload_name}" if parsed.overload_name else parsed.name,
        tuple(_argument(each, on_host) for each in parsed.arguments),
        tuple(_result(each, parsed.arguments) for each in parsed.returns),
    )
    names = [each.name for each in signature.native(signature.is_fillable).arguments]
    if len(set(names)) < len(names):
        raise ValueError("two arguments have one name.")
    return signature


@cache
def _parse(text: str) -> Signature:
    try:
        return _signature(text)
    except ValueError as problem:
        raise OpBuilderError(f"bad schema {text!r}: {problem}") from None


def parse(schemas: Iterable[str]) -> list[Signature]:
    signatures = [_parse(text) for text in schemas]
    names = [signature.function for signature in signatures]
    if twice := [name for name in names if names.count(name) > 1]:
        raise OpBuilderError(f"two schemas are named {twice[0]!r}. Give each op a name, or an overload, of its own.")
    return signatures
