"""Which variant a builder stands for. Other parameters, macros, flags or file names make another variant.

Graphs name a variant by this, so it must be the same on every machine: no device, option or checkout's path is in it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any

from op_builder import files
from op_builder.builders import describe, fingerprint
from op_builder.builders.describe import Builder
from op_builder.spec import Hooks, Identity

_CONSTANTS = "__op_builder_constants__"
_FLAG_HOOKS = ("cxx_args", "nvcc_args", "hipcc_args", "sycl_args", "dlink_args", "extra_ldflags", "libraries_args")
# These count only where they say something.
_LATER_HOOKS = ("source_args", "source_targets", "pip_packages")


def _module(builder: Builder) -> str:
    """A script has the same name whether it is run or imported."""
    name = type(builder).__module__
    if name not in ("__main__", "__mp_main__"):
        return name
    script = sys.modules.get(name)
    stem = os.path.basename(getattr(script, "__file__", None) or "").removesuffix(".py")
    return str(getattr(getattr(script, "__spec__", None), "name", None) or stem or "__main__")


def _constants(members: Mapping[str, Any]) -> list[object]:
    found: list[object] = []
    for name, value in members.items():
        if not name.startswith("__") and name not in ("ROOT", "schemas", "_tuning"):
            held = tuple(fingerprint.bound_values(value)) if callable(value) else value
            # A hook that runs on each call may be counting them in a list.
            if constants := fingerprint.constants(held, mutable=name not in Hooks._fields):
                found.append((name, constants))
    return found


def _made_with(builder: Builder) -> list[object]:
    """The constants of its classes and of their hooks' closures. A function that makes classes leaves them there."""
    classes = [each for each in type(builder).__mro__[:-1] if not each.__module__.startswith(f"{__package__}.")]
    for each in classes:
        # Read once, so that what a class keeps later, such as its loaded op, does not turn an edit into a variant.
        if _CONSTANTS not in vars(each):
            setattr(each, _CONSTANTS, _constants(vars(each)))
    own_hooks = {name: value for name, value in vars(builder).items() if name in Hooks._fields}
    return [*_constants(own_hooks), *(constant for each in classes for constant in vars(each)[_CONSTANTS])]


def _asked(builder: Builder, hook: str) -> Any:
    try:
        said = getattr(builder, hook)()
        if hook in _LATER_HOOKS and isinstance(said, Mapping):
            said = [word for path, words in said.items() for word in (path, *describe.texts(builder, hook, words))]
        return describe.macros(builder, said) if hook == "defines" else describe.texts(builder, hook, said)
    except Exception:  # the load reports it, or a fallback covers for it
        return []


def _is_made_by_a_function(builder: Builder) -> bool:
    found: object = sys.modules.get(type(builder).__module__)
    for name in type(builder).__qualname__.split("."):
        found = getattr(found, name, None)
    return found is not type(builder)


def of(builder: Builder) -> Identity:
    with describe.targeting(builder, builder._usual_targets()):
        said: Mapping[str, list[str]] = {
            hook: _asked(builder, hook) for hook in ("defines", "sources", "include_paths", *_FLAG_HOOKS)
        }
        further = [words for hook in _LATER_HOOKS if (words := _asked(builder, hook))]
    root = describe.root_of(builder)
    builds = [
        [word.replace(f"{root}/", "").replace(sys.prefix, "") for word in words] for words in (*said.values(), *further)
    ]
    file = getattr(sys.modules.get(type(builder).__module__), "__file__", None)
    place = os.path.relpath(root, os.path.dirname(os.path.abspath(file or "x"))) if type(builder).ROOT else None
    name, parameters = describe.name_of(builder), files.key_of(fingerprint.whole(sorted(builder._parameters().items())))
    title = _module(builder), type(builder).__qualname__, name, builder._BACKEND
    return Identity(
        package=type(builder).__module__.partition(".")[0],
        title=f"{describe.title(builder)} ({name})",
        parameters=parameters,
        variant=files.key_of(title, parameters, _made_with(builder), place, builds),
        factory_macros={m.partition("=")[0]: m for m in said["defines"]} if _is_made_by_a_function(builder) else {},
    )


def traced_code(hooks: Hooks) -> str:
    traced = hooks.outputs, hooks.fake, hooks.setup_context, hooks.backward
    return files.key_of([fingerprint.code_of(hook) for hook in traced if hook])
