"""Settling what a build runs with: toolchain, targets, torch's flags, and the files that it generates."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from op_builder import files
from op_builder.accelerator import backend, host, targets
from op_builder.accelerator.base import Toolchain
from op_builder.binding import generate, schema
from op_builder.engines import torch_flags
from op_builder.engines.commands import Commands
from op_builder.engines.supervisor import Supervisor
from op_builder.errors import Unavailable
from op_builder.plan import GENERATED, Plan


def toolchain(plan: Plan) -> Toolchain:
    if "host_only" not in plan.modes:
        return backend(plan.backend).toolchain()
    with suppress(Unavailable):  # host sources may include the toolkit's headers, if there is one
        return backend(plan.backend).toolchain()._replace(device=None)
    return Toolchain(host.cxx())


def commands(plan: Plan, found: Toolchain, supervisor: Supervisor) -> Commands:
    reach = plan.targets
    if "host_only" not in plan.modes:
        reach = targets.within_reach(backend(plan.backend), found, plan.targets, plan.target_origin)
    return Commands(plan, found, reach, torch_flags.for_plan(plan, found, supervisor), supervisor.workspace)


def write_generated(plan: Plan, folder: str) -> dict[str, str]:
    texts = {**plan.generated, **(generate.sources(schema.parse(plan.schemas)) if plan.schemas else {})}
    os.makedirs(os.path.join(folder, GENERATED), exist_ok=True)
    for name, text in texts.items():
        files.write(os.path.join(folder, GENERATED, name), text)
    return texts


def older_standard(made: Commands) -> str | None:
    """A sentence, if the author's -std holds an ATen op below the standard of torch's headers."""

    def year(*flags: str) -> list[int]:
        found = re.findall(r"-std=(?:c|gnu)\+\+(\d\d)", " ".join(flags))
        return [int(digits) + (1900 if digits == "98" else 2000) for digits in found]

    own, theirs = year(*made.plan.cxx_flags, *made.plan.device_flags), year(*made.torch.host)
    if made.plan.kind != "aten" or not own or not theirs or min(own) >= theirs[0]:
        return None
    return (
        f"{made.plan.name!r} sets -std=c++{min(own) % 100}, which overrides torch's -std=c++{theirs[0] % 100}. Drop it."
    )
