"""Which builder holds which name in the dispatcher: edits replace, variants stand side by side, strangers clash."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence

import torch

from op_builder import files
from op_builder.binding.operator import Operator
from op_builder.binding.schema import Signature
from op_builder.errors import OpBuilderError, RestartRequired
from op_builder.record import Record


class Owner(Record):
    """What stays the same when a builder's sources, or its class in a notebook, are edited."""

    package: str
    builder: str
    parameters: str


_operators: dict[str, tuple[Operator, dict[str, Owner]]] = {}
_claims: dict[str, list[Operator]] = {}
lock = threading.RLock()
# A child must not inherit the lock from a thread that it does not have.
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]


def _retire(operator: Operator) -> None:
    def refuse(device: str) -> None:
        raise RestartRequired(
            f"the schema of {operator.name} changed, and torch cannot redefine an op. Call it through what load() "
            "or lazy() returned last, or restart Python."
        )

    operator.withdraw_all()
    operator.on_first_call, operator.is_retired = refuse, True


def _is_free(namespace: str, signature: Signature, owners: Mapping[str, Owner]) -> bool:
    name, (package, _, parameters) = f"{namespace}::{signature.name}", next(iter(owners.values()))
    if name not in _operators:
        if torch._C._jit_get_schemas_for_operator(name):
            raise OpBuilderError(
                f"{name} is already defined by another library. Give {package}'s op another NAMESPACE."
            )
        return True
    operator, holders = _operators[name]
    if stranger := next((holder for holder in holders.values() if holder.package != package), None):
        raise OpBuilderError(
            f"{name} is already defined by {stranger.builder}, so {next(iter(owners.values())).builder} cannot define "
            "it. Give one of them another NAMESPACE."
        )
    same_builder = [holders[backend] == owner for backend, owner in owners.items() if backend in holders]
    if not all(same_builder) or not (same_builder or parameters in (each.parameters for each in holders.values())):
        return False
    return operator.signature == signature


def claim(namespace: str, wanted: Sequence[tuple[Signature, Mapping[str, Owner]]]) -> list[Operator]:
    """Define or find each op for its owners (by backend). A later variant gets a namespace of its own."""
    with lock:
        own = f"{namespace}_{files.key_of(sorted({owner for _, owners in wanted for owner in owners.values()}))[:8]}"
        edited = f"{own}_{files.key_of([signature.schema() for signature, _ in wanted])[:8]}"
        chosen = next((name for name in (namespace, own) if all(_is_free(name, *each) for each in wanted)), edited)
        claimed = []
        for signature, owners in wanted:
            if (name := f"{chosen}::{signature.name}") not in _operators:
                _operators[name] = Operator(chosen, signature), {}
            operator, holders = _operators[name]
            holders.update(owners)
            operator.is_retired = False
            claimed.append(operator)
        # The same builders may have held other ops before their schemas were edited.
        for operator in _claims.get(own, []):
            if operator not in claimed:
                _retire(operator)
        _claims[own] = claimed
        return claimed
