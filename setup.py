"""The metadata is in pyproject.toml. This adds the bundled ops, prebuilt, if a variable asks for them."""

import os
import sys
from typing import Any

from setuptools import setup

sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))

import op_builder


def prebuilt_ops() -> dict[str, Any]:
    variables = [
        name for name in os.environ if name.startswith("OP_BUILDER_BUILD_") and name != "OP_BUILDER_BUILD_TIMEOUT"
    ]
    if not any(op_builder.options._variable_switch(name, False) for name in variables):
        return {}
    try:
        from op_builder.ops.bundled import BUILDERS
        from op_builder.wheels.command import is_requested
    except ModuleNotFoundError as error:
        raise SystemExit(
            f"Prebuilding ops needs {error.name}, which pip's build isolation hides. Run:\n"
            "  pip install torch ninja packaging setuptools && pip install --no-build-isolation ."
        ) from None
    backends = {"cpu", op_builder.get_accelerator().name}
    chosen = [each for each in BUILDERS if each._accelerator().name in backends and is_requested(each, default=False)]
    return {"ext_modules": [each.builder() for each in chosen], "cmdclass": {"build_ext": op_builder.BuildExtension}}


setup(**prebuilt_ops())
