"""From a builder to a spec. The hooks that describe a build run here, once for each load, and nowhere later."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import partial

from op_builder.accelerator import targets
from op_builder.accelerator.base import Targets
from op_builder.accelerator.targets import Origin
from op_builder.builders import describe
from op_builder.builders.describe import Builder
from op_builder.errors import OpBuilderError, Unavailable
from op_builder.loader import search
from op_builder.spec import Hooks, Spec, Specialization


def hooks_of(builder: Builder) -> Hooks:
    """Those that the author defined. An attribute that only shares a hook's name is a parameter."""
    found = {name: hook for name in Hooks._fields if callable(hook := getattr(builder, name))}
    return Hooks(**{k: hook for k, hook in found.items() if getattr(hook, "__module__", None) != f"{__package__}.base"})


def _vet(builder: Builder) -> None:
    from op_builder.binding import schema  # only a compile needs it

    if (kind := describe.kind_of(builder)) != "aten":
        schema.require_stable_abi(describe.name_of(builder), kind)
    if not builder.is_compatible():
        why = builder.error_log or "its is_compatible() gave no reason in error_log"
        raise Unavailable(f"{describe.name_of(builder)!r} cannot be built on this machine: {why}")


def _specializations(builder: Builder) -> tuple[Specialization, ...]:
    from op_builder.binding import specialization  # a hit for an op with one binary does without it

    listed, source = builder.specializations() or (), f"specializations() of {describe.title(builder)}"
    sets = [listed] if isinstance(listed, Mapping) else listed
    return tuple(dict.fromkeys(specialization.parse(each, source) for each in sets))


def spec(builder: Builder, fixed: tuple[Targets, Origin] | None = None, waiting: tuple[str, ...] = ()) -> Spec:
    """For `fixed` targets, or else for this machine. `waiting` has the ops that depend on this one."""
    name = describe.name_of(builder)
    if name in waiting:
        raise OpBuilderError(f"these ops depend on each other in a circle: {' -> '.join([*waiting, name])}.")
    wanted, origin = fixed or targets.for_this_machine(builder._accelerator(), describe.authors_targets(builder))
    home, others = describe.home_of(builder), {}
    with describe.targeting(builder, wanted) as asked:
        defines = builder.defines()
        plan = describe.plan(builder, wanted, origin, defines)
        backend_macros = tuple(builder._backend_args().get("defines", ()))
    for each in search.shipped_targets(name, plan.backend, home) - {plan.targets} if asked.was_read else ():
        with describe.targeting(builder, each):
            others[each] = describe.plan(builder, each, origin, builder.defines())
    # Of a copy, or changing the builder's parameters for the next variant would change this one's results.
    hooks = hooks_of(copy.copy(builder)) if plan.traits.has_schemas else Hooks()
    if plan.device_kernels and not hooks.launch:
        raise OpBuilderError(f"{describe.title(builder)} has device_kernels() and no launch(). A device op needs both.")
    tuning = builder._tuning
    if tuning:
        tuning.check(plan.schemas)
    return Spec(
        base=plan,
        others=others,
        merges_macros=isinstance(defines, Mapping),
        backend_macros=backend_macros,
        home=home,
        depends=() if fixed else tuple(spec(each, None, (*waiting, name)) for each in builder.depends()),
        hooks=hooks,
        vet=partial(_vet, builder),
        tuning=tuning,
        specializations=_specializations(builder) if hooks.specialize else (),
        choice=tuning.choices[tuning.default] if tuning else {},
    )


def to_build(builder: Builder) -> list[Spec]:
    """One spec for each binary that `build()` makes."""
    found = spec(builder)._replace(to_run=False).binaries()
    if not found:
        raise OpBuilderError(
            f"{describe.title(builder)} has specialize() and no specializations(), so only a call can say what to "
            "build. List the sets there, or run the program under `op-builder record`."
        )
    return found
