"""From a builder's hooks to a plan. What an author can get wrong is refused here, by name."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from op_builder import options
from op_builder.accelerator import targets
from op_builder.accelerator.base import Accelerator, Targets
from op_builder.accelerator.targets import Origin
from op_builder.builders import device_ops, inputs
from op_builder.errors import OpBuilderError
from op_builder.plan import GENERATED, TRAITS, Kind, Package, Plan
from op_builder.spec import define

_HOST_SUFFIXES = (".cpp", ".cc", ".cxx", ".c++", ".C", ".c")
_HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl")
# An `OpBuilder`. That class calls this module, so it cannot be imported here.
Builder = Any


class Asked:
    """The targets that a builder's hooks are being asked about."""

    def __init__(self, builder: Builder, wanted: Targets) -> None:
        self.builder, self.targets, self.was_read = builder, wanted, False


_asked: ContextVar[Asked | None] = ContextVar("op_builder.asked", default=None)


def title(builder: Builder) -> str:
    """What errors call it."""
    return builder._TITLE or f"{type(builder).__module__}:{type(builder).__qualname__}"


def _identifier(builder: Builder, what: str, value: object) -> str:
    if not (isinstance(value, str) and value.isidentifier() and value.isascii() and len(value) <= 128):
        raise OpBuilderError(
            f"{what} of {title(builder)} is {value!r}; expected up to 128 letters, digits and underscores, not "
            "starting with a digit."
        )
    return value


def name_of(builder: Builder) -> str:
    return _identifier(builder, "the NAME", builder.name or builder.NAME)


def namespace_of(builder: Builder) -> str:
    return _identifier(builder, "the NAMESPACE", builder.NAMESPACE or name_of(builder)) + options.name_suffix


def texts(builder: Builder, hook: str, value: Any) -> list[str]:
    """A hook's result as a list without blanks. One item may stand for a list of it."""
    items = [value] if isinstance(value, (str, os.PathLike)) else [] if value is None else value
    try:
        found = [os.fsdecode(item) for item in items if item is not None]
    except TypeError:
        raise OpBuilderError(f"{hook}() of {title(builder)} returned {value!r}; expected a list of strings.") from None
    return [item for item in found if item.strip()]


def _single_lines(builder: Builder, words: Iterable[str]) -> None:
    if broken := [word for word in words if "\n" in word or "\r" in word or "\0" in word]:
        raise OpBuilderError(f"{broken[0]!r} in {title(builder)} holds a line break or NUL, which no command can.")


def split_as_shell(text: str) -> list[str]:
    import shlex  # a hit seldom needs it

    try:
        return shlex.split(text)
    except ValueError as error:
        raise OpBuilderError(f"the flags {text!r} cannot be split as a shell would: {error}.") from None


def arguments(flags: Sequence[str]) -> list[str]:
    """Each item is one argument, unless it is plainly several, as `-Xptxas -O3` and `-isystem /opt/include` are."""
    words = []
    for flag in map(str.strip, flags):
        is_several = " " in flag and re.match(r"-(?![DIL]\S)[\w-]+ |-[^'\"]* --?[a-zA-Z]", flag)
        words += split_as_shell(flag) if is_several else [flag]
    return words


def root_of(builder: Builder) -> str:
    """A class from a notebook has no file, and starts from the working folder."""
    owners = [each for each in type(builder).__mro__ if not each.__module__.startswith(f"{__package__}.")]
    hooks = (vars(each)[hook] for hook in ("sources", "generated_sources") for each in owners if hook in vars(each))
    file = getattr(next(hooks, None), "__globals__", {}).get("__file__") or ""
    return os.path.abspath(os.path.join(os.path.dirname(file), os.path.expanduser(builder.ROOT or "")))


def home_of(builder: Builder) -> str | None:
    """The folder of the package that ships the op: that of `absolute_name()`, or else of the builder's class."""
    top, *inner = (builder.absolute_name() or "").split(".")
    if inner:
        import importlib.util

        spec = getattr(sys.modules.get(top), "__spec__", None) or importlib.util.find_spec(top)
        if spec and spec.submodule_search_locations:
            return os.path.join(next(iter(spec.submodule_search_locations)), *inner[:-1])
    file = getattr(sys.modules.get(type(builder).__module__), "__file__", None)
    return os.path.dirname(os.path.abspath(file)) if file else None


def macros(builder: Builder, given: Any) -> list[str]:
    """What defines() returned, as `NAME` or `NAME=VALUE`."""
    items = (
        [define(*pair) for pair in given.items()] if isinstance(given, Mapping) else texts(builder, "defines", given)
    )
    for item in items:
        _identifier(builder, "a name in defines()", str(item).partition("=")[0])
    return items


def _generated(builder: Builder) -> dict[str, str]:
    generated = dict(builder.generated_sources() or {})
    for name, text in generated.items():
        if not re.fullmatch(r"(\w[\w.+-]*/)*\w[\w.+-]*", str(name), re.ASCII) or not isinstance(text, str):
            raise OpBuilderError(
                f"generated_sources() of {title(builder)} has {name!r}; expected a plain name and text."
            )
    return generated


def _sources(builder: Builder, accelerator: Accelerator, refs: Iterable[str]) -> tuple[str, ...]:
    suffixes = (*_HOST_SUFFIXES, *accelerator.device_suffixes)
    sources = tuple(dict.fromkeys(refs))
    if stray := [ref for ref in sources if not ref.endswith(suffixes)]:
        raise OpBuilderError(
            f"{title(builder)} builds for {accelerator.name}, and cannot compile {stray[0].partition('/')[2]}. "
            f"It takes {', '.join(suffixes)}; GPU sources need CUDAOpBuilder, ROCmOpBuilder or SYCLOpBuilder."
        )
    if not sources:
        raise OpBuilderError(f"{title(builder)} has no sources. Define sources() or generated_sources().")
    return sources


def _packages(builder: Builder) -> tuple[Package, ...]:
    names = [name.strip() for name in texts(builder, "pip_packages", builder.pip_packages())]
    if not names:
        return ()
    if wrong := [name for name in names if not re.fullmatch(r"[\w.-]+", name, re.ASCII)]:
        raise OpBuilderError(
            f"pip_packages() of {title(builder)} has {wrong[0]!r}; expected a name such as nvidia-cublas. "
            "Versions belong in your package's own requirements."
        )
    from op_builder.builders import packages  # few hits need it

    return tuple(map(packages.find, names))


def authors_targets(builder: Builder) -> Targets:
    return targets.parse(
        builder._accelerator(), builder.default_targets() or "", f"default_targets() of {title(builder)}"
    )


@contextmanager
def targeting(builder: Builder, wanted: Targets) -> Iterator[Asked]:
    """Within this, the builder's hooks see these as `self.targets`."""
    token = _asked.set(asked := Asked(builder, wanted))
    try:
        yield asked
    finally:
        _asked.reset(token)


def targets_of(builder: Builder) -> Targets:
    asked = _asked.get()
    if not asked or asked.builder is not builder:
        return targets.for_this_machine(builder._accelerator(), authors_targets(builder))[0]
    asked.was_read = True
    return asked.targets


def kind_of(builder: Builder) -> Kind:
    if builder.device_kernels():
        return "device"
    return "kernel" if texts(builder, "schemas", builder.schemas()) else "stable" if builder.STABLE_ABI else "aten"


def has_schemas(builder: Builder) -> bool:
    return TRAITS[kind_of(builder)].has_schemas


def plan(builder: Builder, wanted: Targets, origin: Origin, defines: Any) -> Plan:
    """Call this within `targeting`. `defines` is what that hook returned."""
    accelerator, folders, more = builder._accelerator(), inputs.Folders(root_of(builder)), builder._backend_args()

    def flags(hook: str, value: Any) -> tuple[str, ...]:
        return folders.flags(builder._arguments(texts(builder, hook, value)))

    if kind_of(builder) == "device":
        device_ops.require_cuda(name_of(builder), accelerator)
    listed = texts(builder, "sources", builder.sources())
    refs = [folders.file(path, "source")[1] for path in listed if not path.endswith(_HEADER_SUFFIXES)]
    generated = _generated(builder)
    suffixes = (*_HOST_SUFFIXES, ".cu", ".hip", ".sycl")
    refs += [f"{GENERATED}/{name}" for name in generated if name.endswith(suffixes)]
    include_dirs = [
        folders.folder(path, "include") for path in texts(builder, "include_paths", builder.include_paths())
    ]
    device_flags, named = accelerator.split_targets(flags("device flags", builder._device_args()))
    if named:
        wanted, origin = targets.parse(accelerator, named, f"the flags of {title(builder)}"), "stated"
    libraries = [
        f"-l{name.strip().removeprefix('-l')}" for name in texts(builder, "libraries_args", builder.libraries_args())
    ]
    modes = ["debug", "asan", "dump_ir"]
    if accelerator.device_suffixes:
        modes += ["disable_ptxas_opt", "host_only"]
    made = Plan(
        name=name_of(builder),
        module=name_of(builder) + options.name_suffix,
        namespace=namespace_of(builder),
        kind=kind_of(builder),
        backend=accelerator.name,
        sources=_sources(builder, accelerator, refs),
        generated=generated,
        include_dirs=tuple(dict.fromkeys(include_dirs)),
        defines=(*macros(builder, defines), *more.get("defines", ())),
        cxx_flags=flags("cxx_args", builder.cxx_args()),
        device_flags=tuple(device_flags),
        link_flags=(*flags("extra_ldflags", builder.extra_ldflags()), *libraries, *more.get("link_flags", ())),
        dlink_flags=flags("dlink_args", builder.dlink_args()) if accelerator.device_suffixes else (),
        aot_flags=flags("fixed_aotflags", more.get("aot_flags")),
        schemas=tuple(texts(builder, "schemas", builder.schemas())),
        modes=(*(mode for mode in modes if getattr(options, mode)), *builder._modes()),
        environment=inputs.environment(),
        targets=wanted,
        target_origin=origin,
        light_headers=options.light_headers and kind_of(builder) == "aten",
        packages=_packages(builder),
        folders={label: folder for folder, label in folders.labels.items()},
    )
    source_args, source_targets = builder.source_args(), builder.source_targets()
    if source_args or source_targets:
        from op_builder.builders import single_sources  # few hits need it

        parse = partial(flags, "source_args")
        made = single_sources.added(made, folders.root, source_args, source_targets, title(builder), parse)
        made = made._replace(folders={label: folder for folder, label in folders.labels.items()})
    all_flags = (*made.compile_flags, *made.link_flags, *made.dlink_flags, *made.aot_flags)
    _single_lines(builder, [*made.sources, *made.folders.values(), *made.defines, *all_flags])
    return device_ops.completed(made, builder.device_kernels(), title(builder)) if made.kind == "device" else made
