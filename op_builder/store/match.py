"""Does this binary serve this request? Each check returns None, or the reason why not as part of a sentence."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from op_builder.accelerator.base import Accelerator
from op_builder.accelerator.runtime import STABLE_SINCE, numbers
from op_builder.plan import OURS
from op_builder.store.manifest import Manifest
from op_builder.store.request import Machine, Request, is_secondary, members_of


def _shown(value: object) -> str:
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value or "")
    return (text if len(text) <= 200 else text[:200] + "...") or "none"


def _difference(built: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    for field in sorted({*built, *now}):
        old, new = built.get(field), now.get(field)
        if old == new:
            continue
        if isinstance(old or {}, dict) and isinstance(new or {}, dict):
            old, new = old or {}, new or {}
            names = (name for name in sorted({*old, *new}) if old.get(name) != new.get(name))
            return f"{field} {next(names, 'itself')} changed"
        if isinstance(old, list) and isinstance(new, list) and len(old + new) > 12:
            gone, added = [word for word in old if word not in new], [word for word in new if word not in old]
            if gone or added:
                old, new = gone, added
        return f"built with {field} {_shown(old)}; now {_shown(new)}"
    return None


def other_op(manifest: Manifest, request: Request) -> str | None:
    return _difference(manifest.recipe, request.recipe) or _difference(manifest.abi, request.abi)


def _binds_shipped(ref: str, request: Request) -> bool:
    """A shipped binary is held to the author's files: those with a label, and those that the flags name."""
    if ref.startswith("/"):
        plan = request.plan
        return any(ref in flag for flag in (*plan.defines, *plan.compile_flags, *plan.link_flags))
    return not ref.startswith(f"{OURS}/") and not is_secondary(ref) and not members_of(ref)


def changed_input(inputs: Mapping[str, str | None], request: Request, shipped: bool) -> str | None:
    """A shipped binary needs no sources, and is not held to op-builder's headers or to those of the system."""
    for ref, built in inputs.items():
        if shipped and not _binds_shipped(ref, request):
            continue
        if built is None and (group := members_of(ref)):
            if path := request.first_present(*group):
                return f"{path} is new"
            continue
        now = request.digest(ref)
        if now == built:
            continue
        # A machine without a compiler lacks a shared library's development files too.
        if now is None and (shipped or (is_secondary(ref) and not request.compilers)):
            continue
        what = "is new" if built is None else "is gone" if now is None else "changed"
        return f"{request.plan.path(ref).replace('//', '/')} {what}"
    return None


def other_compiler(manifest: Manifest, request: Request) -> str | None:
    for role, digest in (request.compilers or {}).items():
        built = manifest.compilers.get(role, {})
        parts = built.get("parts", {})
        if built.get("digest") != digest or any(request.digest(p) not in (None, d) for p, d in parts.items()):
            return f"the {role} compiler changed; it was {built.get('name', 'not set')}"
    return None


def other_targets(manifest: Manifest, request: Request) -> str | None:
    plan, built = request.plan, tuple(manifest.targets)
    suits = request.accelerator.is_good_enough if plan.target_origin == "device" else request.accelerator.includes
    left_out_before = plan.target_origin != "stated" and tuple(manifest.wanted) == plan.targets
    if left_out_before or suits(built, plan.targets):
        return None
    return f"has code for {_shown(manifest.targets)}; {_shown(list(plan.targets))} is asked for"


def unrunnable(manifest: Manifest, accelerator: Accelerator, machine: Machine, any_device: bool) -> str | None:
    """With `any_device` it is enough that one of several unlike GPUs is served."""
    needs = manifest.needs
    if manifest.recipe["kind"] != "aten" and numbers(machine.torch)[:2] < numbers(needs.get("torch", STABLE_SINCE)):
        return f"needs torch {needs.get('torch', STABLE_SINCE)} or newer; this is {machine.torch}"
    served = [accelerator.fit(tuple(manifest.targets), device) for device in machine.devices]
    if served and not (any if any_device else all)(served):
        return f"has code for {_shown(manifest.targets)}; this machine has {_shown(list(machine.devices))}"
    if lacking := sorted(set(needs.get("cpu", ())) - machine.cpu_features):
        return f"needs the CPU features {_shown(lacking)}, which this CPU lacks"
    if machine.glibc and numbers(needs.get("glibc", "")) > numbers(machine.glibc):
        return f"needs glibc {needs['glibc']}; this system has {machine.glibc}"
    if machine.libstdcxx and numbers(needs.get("libstdcxx", "")) > numbers(machine.libstdcxx[0]):
        return (
            f"needs GLIBCXX_{needs['libstdcxx']}; this process uses {machine.libstdcxx[1]}, which has "
            f"{machine.libstdcxx[0]} (update it with `conda install -c conda-forge libstdcxx-ng`, or set CXX to an "
            "older compiler)"
        )
    if not (toolkit := needs.get("toolkit")):
        return None
    built = tuple(manifest.targets)
    return accelerator.runtime_refusal(toolkit) or accelerator.driver_refusal(built, toolkit, any_device)


def refusal(manifest: Manifest, request: Request, *, shipped: bool, rebuildable: bool, to_run: bool) -> str | None:
    """The whole decision.

    A `shipped` binary comes from a wheel or bundle. Any other one is also held to the user's flags and, if it is
    `rebuildable`, to the compiler and the targets that a build would use now.
    """
    reason = other_op(manifest, request)
    if not shipped:
        reason = reason or _difference(manifest.local, request.local)
    reason = reason or changed_input(manifest.inputs, request, shipped)
    if to_run or request.plan.target_origin == "device":
        any_device = request.plan.target_origin == "stated"
        reason = reason or unrunnable(manifest, request.accelerator, request.machine, any_device)
    if not reason and not shipped and rebuildable and request.compilers:
        return other_compiler(manifest, request) or other_targets(manifest, request)
    return reason or (None if to_run else other_targets(manifest, request))
