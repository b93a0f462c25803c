"""Whether torch would find an Intel GPU. It takes them from Level Zero, through the SYCL runtime, and both filter."""

from __future__ import annotations

import os
from contextlib import suppress

from op_builder import files
from op_builder.accelerator import wsl

DRM, DRI = "/sys/class/drm", "/dev/dri"
_INTEL = b"0x8086"


def _tiles(device: str) -> int:
    """The xe driver has a folder for each tile, and i915 one for each of its graphics units."""
    cards = files.children(os.path.join(device, "drm"))
    parts = [*files.children(device), *(unit for card in cards for unit in files.children(os.path.join(card, "gt")))]
    return max(1, sum(os.path.basename(part).rstrip("0123456789") in ("tile", "gt") for part in parts))


def _count() -> int:
    """Each tile is a device, unless the hierarchy is composite."""
    count, is_composite = 0, os.environ.get("ZE_FLAT_DEVICE_HIERARCHY") == "COMPOSITE"
    for node in files.children(DRM):
        name, device = os.path.basename(node), os.path.join(node, "device")
        with suppress(OSError):
            is_usable = name.startswith("renderD") and os.access(os.path.join(DRI, name), os.R_OK | os.W_OK)
            if is_usable and files.read(os.path.join(device, "vendor")).strip() == _INTEL:
                count += 1 if is_composite else _tiles(device)
    return count


def _left_by_mask(count: int) -> int:
    mask = os.environ.get("ZE_AFFINITY_MASK", "").strip()
    if mask in ("", "default"):
        return count
    named = {entry.partition(".")[0].strip() for entry in mask.split(",")}
    return sum(str(index) in named for index in range(count))


def _is_selected(index: int) -> bool:
    """ONEAPI_DEVICE_SELECTOR holds terms such as `level_zero:0,1`. Those after a `!` discard, and win."""
    terms = [term.strip() for term in os.environ.get("ONEAPI_DEVICE_SELECTOR", "").lower().split(";") if term.strip()]
    is_accepted = all(term.startswith("!") for term in terms)
    for term in terms:
        backend, _, devices = term.removeprefix("!").partition(":")
        if backend.strip() not in ("*", "level_zero"):
            continue
        for device in devices.split(","):
            root, _, part = device.strip().partition(".")
            if root in ("*", "gpu", str(index)):
                if not term.startswith("!"):
                    is_accepted = True
                elif not part:
                    return False
    return is_accepted


def is_any_visible() -> bool:
    if wsl.is_present():
        return bool(wsl.gpus("xpu"))
    return any(map(_is_selected, range(_left_by_mask(_count()))))
