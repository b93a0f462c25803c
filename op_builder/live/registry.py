"""Which op holds which name. This is the only state that kernel ops keep in a module.

In the dispatcher, the first variant of a builder gets its NAMESPACE, and later ones get a suffix. That depends on the
order of loading, so graphs do not use it. They spell an op as `torch.ops.NAMESPACE.TOKEN.name`, where the token says
which variant it is, and which code its traced hooks had. Inductor's cache goes by that text.
"""

from __future__ import annotations

import keyword
from collections.abc import Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch

from op_builder import files
from op_builder.binding.schema import Signature
from op_builder.errors import OpBuilderError
from op_builder.live import internals, serving
from op_builder.live.op import Op, Provider
from op_builder.loader.process import lock
from op_builder.loader.resolve import torch_namespace
from op_builder.spec import Identity

Wanted = Sequence[tuple[Signature, Mapping[str, Provider]]]

# By the NAMESPACE that their builders declared, and then by their full names in the dispatcher.
_ops: dict[str, dict[str, Op]] = {}
_TOKEN = "variant_"


def _check_name(namespace: str, signature: Signature) -> None:
    name, _, overload = signature.name.partition(".")
    if name in ("name", "_dir") or name.startswith("__") or hasattr(internals.Namespace, name):
        raise OpBuilderError(f"an op cannot be named {name!r}, which is an attribute of torch.ops.{namespace} itself.")
    if overload.startswith("_") or keyword.iskeyword(overload) or hasattr(type(torch.ops.aten.neg), overload):
        raise OpBuilderError(f"an overload cannot be named {overload!r}, which Python or torch's op objects use.")


def _belong_together(one: Identity, other: Identity) -> bool:
    """Whether builders of two back ends stand for one variant."""
    shared = one.factory_macros.keys() & other.factory_macros.keys()
    return one.parameters == other.parameters and all(one.factory_macros[n] == other.factory_macros[n] for n in shared)


def _fits(op: Op, signature: Signature, providers: Mapping[str, Provider]) -> bool:
    ours = next(iter(providers.values())).identity
    held = [provider.identity for provider in op.providers.values()]
    if stranger := next((each for each in held if each.package != ours.package), None):
        raise OpBuilderError(
            f"{op.name} is already defined by {stranger.title}, so {ours.title} cannot define it. Give one of them "
            "another NAMESPACE."
        )
    pairs = [(op.providers[backend], new) for backend, new in providers.items() if backend in op.providers]
    if not pairs and not any(_belong_together(ours, each) for each in held):
        return False
    if any(old.identity.variant != new.identity.variant for old, new in pairs):
        return False
    # A graph holds on to the shapes and the backward that it was traced with.
    return op.signature == signature and not (op.traced_as and any(a.traced_code != b.traced_code for a, b in pairs))


def _is_free(known: Mapping[str, Op], namespace: str, signature: Signature, providers: Mapping[str, Provider]) -> bool:
    if op := known.get(f"{namespace}::{signature.name}"):
        return _fits(op, signature, providers)
    name, _, overload = signature.name.partition(".")
    if internals.is_defined(f"{namespace}::{name}", overload):
        package = next(iter(providers.values())).identity.package
        raise OpBuilderError(
            f"{namespace}::{signature.name} is already defined by another library. Give {package}'s op another "
            "NAMESPACE."
        )
    return True


def _variants(op: Op) -> dict[str, str]:
    return {backend: provider.identity.variant[:12] for backend, provider in sorted(op.providers.items())}


def _give_token(declared: str, op: Op) -> None:
    code = files.key_of(op.signature.schema(), sorted(each.traced_code for each in op.providers.values()))[:8]
    op.token = _TOKEN + "_".join([*(word for pair in _variants(op).items() for word in pair), code])
    for dispatched in filter(None, (op.dispatched, op.dispatched.twin)):
        for thing in (dispatched.packet, dispatched.overload):
            internals.name_in_graphs(thing, f"{declared}.{op.token}")


class _Variant(ModuleType):
    """`torch.ops.NAMESPACE.TOKEN`. A graph that was traced in another process may have had other back ends or hooks."""

    def __init__(self, declared: str, token: str) -> None:
        super().__init__(f"torch.ops.{declared}.{token}")  # TorchScript follows attributes only through modules
        self.__declared, self.__token = declared, token

    def __merit(self, op: Op) -> tuple[bool, bool, int] | None:
        words = self.__token.removeprefix(_TOKEN).split("_")
        asked, have = dict(zip(words[:-1:2], words[1::2], strict=False)), _variants(op)
        shared = asked.keys() & have.keys()
        if not shared or any(asked[backend] != have[backend] for backend in shared):
            return None
        return self.__token in op.traced_as, all(op.providers[backend].specify for backend in shared), len(shared)

    def __getattr__(self, name: str) -> Any:
        with lock:
            found = [
                (merit, dispatched.packet)
                for op in _ops[self.__declared].values()
                for dispatched in filter(None, (op.dispatched, op.dispatched.twin))
                if dispatched.packet.__name__ == name and (merit := self.__merit(op))
            ]
            if not found:
                raise AttributeError(
                    f"this variant of {self.__declared}::{name} is not loaded. Load its builder first."
                )
            vars(self)[name] = max(found, key=lambda pair: pair[0])[1]
            return vars(self)[name]


def _look_up(declared: str, name: str) -> _Variant:
    if not name.startswith(_TOKEN) or internals.is_defined(f"{declared}::{name}", ""):
        raise AttributeError(name)  # torch then looks for an op
    found = vars(torch_namespace(declared))[name] = _Variant(declared, name)
    return found


def _forget_look_ups(declared: str) -> None:
    attributes = vars(torch_namespace(declared))
    attributes["__getattr__"] = partial(_look_up, declared)
    for name in [name for name, value in attributes.items() if isinstance(value, _Variant)]:
        del attributes[name]


def _retire_others(known: Mapping[str, Op], claimed: Sequence[Op], providers: Sequence[Provider]) -> None:
    """The same builders may have held other ops before their schemas or hooks were edited."""
    for op in known.values():
        for new in providers if op not in claimed else ():
            old = op.providers.get(new.backend)
            if old and old.specify and old.identity.variant == new.identity.variant:
                op.providers = {**op.providers, new.backend: old._replace(specify=None)}
                op.withdraw(old.accelerator.device_types)


def claim(declared: str, wanted: Wanted) -> list[Op]:
    """Define or find each op for its providers, which are by back end."""
    torch_namespace(declared)
    for signature, _ in wanted:
        _check_name(declared, signature)
    everyone = [provider for _, providers in wanted for provider in providers.values()]
    own = f"{declared}_{files.key_of(sorted({each.identity.variant for each in everyone}))[:8]}"
    with lock:
        known = _ops.setdefault(declared, {})
        free = (name for name in (declared, own) if all(_is_free(known, name, *each) for each in wanted))
        if not (chosen := next(free, None)):
            edit = [signature.schema() for signature, _ in wanted], [each.traced_code for each in everyone]
            chosen = f"{own}_{files.key_of(edit)[:8]}"
        claimed = []
        for signature, _ in wanted:
            if (name := f"{chosen}::{signature.name}") not in known:
                known[name] = Op(chosen, signature, serving.first_call)
            claimed.append(known[name])
        for op, (_, providers) in zip(claimed, wanted, strict=True):
            op.add_providers(providers)
            _give_token(declared, op)
        _retire_others(known, claimed, everyone)
        _forget_look_ups(declared)
        return claimed


def ops_of(declared: str, identity: Identity) -> list[Op]:
    """Those that a builder serves now."""
    with lock:
        return [
            op
            for op in _ops.get(declared, {}).values()
            if any(each.specify and each.identity.variant == identity.variant for each in op.providers.values())
        ]
