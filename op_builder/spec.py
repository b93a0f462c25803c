"""All that a builder's hooks said for one load, as frozen data. Nothing below `builders/` sees the builder itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from op_builder.accelerator.base import Targets
from op_builder.plan import Plan
from op_builder.record import Record

Hook = Callable[..., Any] | None
Macros = Mapping[str, object]
# Declares the types that `specialize` chose. `<op_builder/tensor.h>` includes it.
TYPES_HEADER = "op_builder_types.h"


class Hooks(Record):
    """The author's Python that runs when an op is called or traced. Each takes the op's name first."""

    outputs: Hook = None
    fake: Hook = None
    setup_context: Hook = None
    backward: Hook = None
    specialize: Hook = None
    launch: Hook = None


class Identity(Record):
    """Which variant a builder stands for. It stays the same when the text of its sources is edited."""

    package: str
    title: str
    # A digest of the instance's attributes. Builders of other back ends join an op only if theirs is equal.
    parameters: str
    # A digest of the title, the parameters, and the macros, flags and file names that it builds with.
    variant: str
    # The macros of a class that a function made, which are that function's parameters in effect.
    factory_macros: dict[str, str]


class Specialization(Record):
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


class Spec(Record):
    # What the hooks said for this machine's targets, without the macros of tuning and `specialize`.
    base: Plan
    # The same for the targets of shipped binaries, where the hooks depend on `self.targets`.
    others: Mapping[Targets, Plan]
    # Whether defines() returned a mapping, whose entries a tuning choice replaces; and the back end's own macros.
    merges_macros: bool
    backend_macros: tuple[str, ...]
    # The folder of the package that may ship binaries and tuning tables.
    home: str | None
    depends: tuple[Any, ...]  # of Spec
    hooks: Hooks
    # Asks is_compatible(), and raises if the op cannot be compiled here.
    vet: Callable[[], None]
    # The `Space` of `tuning.autotune`, and what `specializations()` listed.
    tuning: Any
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
