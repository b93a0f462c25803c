"""NVIDIA GPUs as the driver's management library sees them. Unlike the CUDA runtime, it leaves `fork` working."""

from __future__ import annotations

import ctypes
import os
from functools import cache
from typing import Any

from op_builder import files

_PROC = "/proc/driver/nvidia"


def _ask() -> dict[str, Any]:
    nothing: dict[str, Any] = {"driver": None, "gpus": []}
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return nothing
    if nvml.nvmlInit_v2():
        return nothing
    try:
        count, driver, gpus = ctypes.c_uint(), ctypes.c_int(), []
        nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
        nvml.nvmlSystemGetCudaDriverVersion_v2(ctypes.byref(driver))
        for index in range(count.value):
            handle, major, minor = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
            uuid = ctypes.create_string_buffer(96)
            if not nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)):
                nvml.nvmlDeviceGetCudaComputeCapability(handle, ctypes.byref(major), ctypes.byref(minor))
                nvml.nvmlDeviceGetUUID(handle, uuid, len(uuid))
                gpus.append([uuid.value.decode(), f"{major.value}.{minor.value}"])
        return {"driver": f"{driver.value // 1000}.{driver.value % 1000 // 10}" if driver else None, "gpus": gpus}
    finally:
        nvml.nvmlShutdown()


@cache
def facts() -> dict[str, Any]:
    """`driver`, the newest CUDA that it runs, and `gpus`, each as [UUID, capability] in PCI order."""
    cards = files.children(f"{_PROC}/gpus")
    if not cards:
        return _ask()
    # Starting NVML takes longer than a whole warm load. Its answer holds until a reboot or another set of devices.
    nodes = sorted(name for name in os.listdir("/dev") if name.startswith("nvidia"))
    try:
        boot, version = (files.sha256(files.read(p)) for p in ("/proc/sys/kernel/random/boot_id", f"{_PROC}/version"))
    except OSError:
        return _ask()
    return files.remembered(("nvml", boot, version, cards, nodes), _ask, lambda answer: bool(answer["gpus"]))
