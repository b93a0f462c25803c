"""A learned heuristic: a decision tree in JSON, evaluated in plain Python."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from op_builder.tuning.features import Context

# A number may lie this factor beyond those that the tree was trained on.
_MARGIN = 2


def same_hardware(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """A CPU's cache size does not count: it is reported differently without lscpu, as in a slim image."""
    is_cpu = any(isinstance(part, str) for part in other.get("device_capa", ()))
    return {**one, "shared_memory": None} == {**other, "shared_memory": None} if is_cpu else one == other


def same_kind_of_hardware(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return same_hardware(one, other) or all(one.get(f) == other.get(f) for f in ("device_capa", "shared_memory"))


def hardware_name(hardware: Mapping[str, Any]) -> str:
    capability = hardware.get("device_capa")
    shown = ".".join(map(str, capability)) if isinstance(capability, list) else capability
    return f"{hardware.get('device', 'a device')} (capability {shown}, shared memory {hardware.get('shared_memory')})"


def choices(node: Mapping[str, Any]) -> set[str]:
    """Those that a tree can give."""
    return choices(node["yes"]) | choices(node["no"]) if "feature" in node else {node["choice"]} - {None}


def fits(learned: Mapping[str, Any], known_choices: Iterable[str], hardware: Mapping[str, Any]) -> bool:
    return choices(learned["tree"]) <= set(known_choices) and same_kind_of_hardware(learned["hardware"], hardware)


def check(table: Mapping[str, Any]) -> None:
    """Raises what evaluating a damaged heuristic would."""
    pending = [table["tree"]]
    while pending:
        node = pending.pop()
        if "feature" in node:
            pending += [node["yes"], node["no"]]
            str(node["is"]) if "is" in node else float(node["at_most"] + 0)
    if not choices(table["tree"]) <= set(table["choices"]):
        raise ValueError("its tree has a choice that it does not list")
    if not all(low <= high + 0 for low, high in table["ranges"].values()) or not all(table["categories"].values()):
        raise ValueError("its ranges or categories are empty")


def predict(table: Mapping[str, Any], context: Context) -> str | None:
    """None where it is unsure: in a leaf without a safe choice, or for a call unlike any that it was trained on."""
    for name, (low, high) in table["ranges"].items():
        value = context.get(name, "")
        if isinstance(value, str) or not min(low / _MARGIN, low * _MARGIN) <= value <= max(
            high * _MARGIN, high / _MARGIN
        ):
            return None
    if any(str(context.get(name)) not in seen for name, seen in table["categories"].items()):
        return None
    node = table["tree"]
    while "feature" in node:
        if node["feature"] not in context:
            return None
        value = context[node["feature"]]
        node = node["yes" if (str(value) == node["is"] if "is" in node else value <= node["at_most"]) else "no"]
    choice: str | None = node["choice"]
    return choice
