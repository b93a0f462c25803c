"""All that a builder's hooks said for one load, as frozen data. Nothing below `describe` sees the builder itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import is_
from types import CodeType
from typing import TYPE_CHECKING, Any, Protocol

from op_builder.accelerator.base import Targets
from op_builder.plan import Plan
from op_builder.structs import Struct

Hook = Callable[..., Any] | None
Macros = Mapping[str, object]
# Declares the types that `specialize` chose. `<op_builder/tensor.h>` includes it.
TYPES_HEADER = "op_builder_types.h"
# The options that change which binary a builder gives.
BUILD_OPTIONS = ("accelerator", "targets", "host_only", "debug", "dump_ir", "disable_ptxas_opt", "asan")


class Hooks(Struct):
    """The author's Python that runs when an op is called or traced. Each takes the op's name first."""

    outputs: Hook = None
    fake: Hook = None
    setup_context: Hook = None
    backward: Hook = None
    specialize: Hook = None
    launch: Hook = None


def are_same(ones: Sequence[object], others: Sequence[object]) -> bool:
    return len(ones) == len(others) and all(map(is_, ones, others))


class Identity(Struct):
    """What a load is described by. Only an edit of its files leaves all of it as it was."""

    package: str
    title: str
    # A digest of the instance's attributes. Builders of other back ends join an op only if theirs is equal.
    parameters: str
    # The macros of a class that a function made, which are that function's parameters in effect.
    factory_macros: dict[str, str]
    # A digest of the title, the parameters, and the macros, flags, file names and kernels that it builds with.
    family: str
    # The same with the inline text. Saved graphs name it, so it is the same on every machine.
    variant: str
    # What holds only in this process: where its files are, the hooks that calls run, and options and variables.
    folders: tuple[str, ...]
    objects: tuple[object, ...]
    settings: str
    # Whether it is a class and its files alone, with no value that could make a variant of it.
    is_bare: bool

    def is_alike(self, other: Identity) -> bool:
        return (self.variant, self.folders) == (other.variant, other.folders) and are_same(self.objects, other.objects)

    def is_same(self, other: Identity) -> bool:
        return self.is_alike(other) and self.settings == other.settings

    def is_edit_of(self, other: Identity) -> bool:
        """Or the same again. The very same code of hooks, with other values bound to it, is another variant."""
        codes = ([part for part in each.objects if isinstance(part, CodeType)] for each in (self, other))
        is_rebound = self.variant == other.variant and are_same(*codes) and not are_same(self.objects, other.objects)
        return self.family == other.family and not is_rebound


class Specialization(Struct):
    """One set that `specialize` returned, as C++ text, in the order of its names."""

    macros: tuple[tuple[str, str | None], ...]
    types: tuple[tuple[str, str], ...]

    def __str__(self) -> str:
        pairs = sorted((*self.macros, *self.types), key=lambda pair: pair[0])
        return " ".join(name if value is None else f"{name}={value}" for name, value in pairs) or "no macros"


def define(name: str, value: object) -> str:
    if value is None:
        return name
    return f"{name}={int(value) if isinstance(value, bool) else value}"


if TYPE_CHECKING:

    class Tuning(Protocol):
        """What `tuning.autotune` attaches to a builder. Its class describes each member."""

        @property
        def op(self) -> str: ...
        @property
        def choices(self) -> Mapping[str, Macros]: ...
        @property
        def default(self) -> str: ...
        def check(self, schemas: Sequence[str]) -> None: ...
        def policy(self, *arguments: Any) -> Any: ...
        def explain(self, spec: Spec) -> list[str]: ...
        def shipping(self, defaults: Sequence[Spec], built: Sequence[Any]) -> tuple[list[Spec], list[str]]: ...


class Spec(Struct):
    # What the hooks said for this machine's targets, without the macros of tuning and `specialize`.
    base: Plan
    # The same for the targets of shipped binaries, where the hooks depend on `self.targets`.
    others: Mapping[Targets, Plan]
    # Whether defines() returned a mapping, whose entries a tuning choice replaces; and the back end's own macros.
    merges_macros: bool
    backend_macros: tuple[str, ...]
    # The folder of the package that may ship binaries and tuning tables.
    home: str | None
    depends: tuple[Spec, ...]
    hooks: Hooks
    # Asks is_compatible(), and raises if the op cannot be compiled here.
    vet: Callable[[], None]
    tuning: Tuning | None
    # What `specializations()` listed.
    specializations: tuple[Specialization, ...]
    # Which of the builder's binaries this stands for.
    choice: Macros
    specialization: Specialization | None = None
    takes_shipped: bool = True
    to_run: bool = True

    @property
    def plan(self) -> Plan:
        return self._chosen(self.base)

    def plan_as_for(self, targets: Targets) -> Plan:
        """The plan that a binary for `targets` was built from. Flags may follow targets, as DeepSpeed's do."""
        other = self.others.get(targets, self.base)
        return self._chosen(other)._replace(targets=self.base.targets, target_origin=self.base.target_origin)

    def binaries(self) -> list[Spec]:
        """One spec for each binary that `build()` makes."""
        if not self.hooks.specialize or self.specialization:
            return [self]
        return [self._replace(specialization=each) for each in self.specializations]

    def _chosen(self, plan: Plan) -> Plan:
        if not self.choice and not self.specialization:
            return plan
        plan = plan._replace(has_siblings=True)
        # Shipped binaries are matched by their macros in order, so this order cannot change.
        defines = [each for each in plan.defines if each not in self.backend_macros]
        for name, value in self.choice.items():
            names = [each.partition("=")[0] for each in defines]
            if self.merges_macros and name in names:
                defines[names.index(name)] = define(name, value)
            else:
                defines.append(define(name, value))
        defines += [each for each in plan.defines if each in self.backend_macros]
        if not self.specialization:
            return plan._replace(defines=tuple(defines))
        macros, types = self.specialization
        replaced = {name for name, _ in (*macros, *types)}
        defines = [each for each in defines if each.partition("=")[0] not in replaced]
        defines += [*(define(*macro) for macro in macros), "OP_BUILDER_SPECIALIZED"]
        # An alias, unlike a macro, leaves `template <class T>` in other people's headers alone.
        lines = [f"using {name} = {cpp};\n#define {name} {name}\n" for name, cpp in types]
        return plan._replace(defines=tuple(defines), generated={**plan.generated, TYPES_HEADER: "".join(lines)})
