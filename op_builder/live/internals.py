"""Every private Python name, mangled symbol and memory layout of torch's that kernel ops rely on.

Symbols and layouts serve only the direct call. They are probed, and if one is missing or differs, calls go through the
dispatcher and torch's stable ABI. The Python names are the ones that `torch.library.custom_op` is itself built from.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from types import MethodType
from typing import Any

import torch

from op_builder.record import Record

_C: Any = torch._C
Key = _C.DispatchKey

# Python names

any_requires_grad = _C._any_requires_grad
are_transforms_active = _C._are_functorch_transforms_active
is_alias_of = _C._is_alias_of
has_kernel = _C._dispatch_has_kernel_for_dispatch_key
Namespace = torch._ops._OpNamespace
# As `torch.compiler.disable`, which would import Dynamo when it decorates.
untraced = torch._compile._disable_dynamo
# `torch.autograd.graph.increment_version`, for a sequence of tensors.
mark_written = _C._increment_version


class Cuda(Record):
    current_device: Callable[[], int]
    # The handle of a device's current stream. `torch.cuda.current_stream` takes longer than a launch.
    current_stream: Callable[[int], int]
    on_device: Callable[[int], Any]


def cuda() -> Cuda:
    """Under a torch without CUDA, its functions raise as those of `torch.cuda` do."""
    current_device = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)
    current_stream = getattr(_C, "_cuda_getCurrentRawStream", lambda at: torch.cuda.current_stream(at).cuda_stream)
    return Cuda(current_device, current_stream, torch.cuda.device)


def hide_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break, Dynamo would compile it and all that it calls. `torch.compiler.disable` costs 2 s."""
    with suppress(AttributeError):
        frames = _C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def lasting_library(namespace: str) -> torch.library.Library:
    """One whose ops stay defined while Python exits. Calling an op that torch has removed reads freed memory."""
    library = torch.library.Library(namespace, "FRAGMENT")
    # The library's finalizer holds the handle that this replaces.
    library.m = _C._dispatch_library("FRAGMENT", namespace, "", __file__, 0)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library.m))
    return library


def is_defined(qualified_name: str, overload: str) -> bool:
    return any(schema.overload_name == overload for schema in _C._jit_get_schemas_for_operator(qualified_name))


def in_forward_mode() -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


def below_autograd(overload: Any, keyset: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with _C._AutoDispatchBelowAutograd():
        return overload.redispatch(keyset & _C._after_autograd_keyset, *args, **kwargs)


def call_kernel(overload: Any, key: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return overload._op_dk(key, *args, **kwargs)


def quick_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without its Python half, which only looks after `torch.func`."""
    found: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return found


@cache
def dtype_of(code: int) -> torch.dtype:
    names = (name for name in _DTYPES.split() for prefix in ("aoti_torch", "torch") if _code(prefix, name) == code)
    found: torch.dtype = getattr(torch, next(names))
    return found


def _code(prefix: str, dtype: str) -> int | None:
    getter = getattr(libraries(), f"{prefix}_dtype_{dtype}", None)
    return int(getter()) if getter else None


def is_fx_tracing() -> bool:
    tracing = torch.fx._symbolic_trace
    # Where the newer function exists, the older one prints a warning.
    return bool(getattr(tracing, "is_fx_symbolic_tracing", tracing.is_fx_tracing)())


def set_default_fake(qualified_name: str, function: Callable[..., Any], library: torch.library.Library) -> None:
    """As `torch.library.register_fake`, but it gives way if the user calls that later."""
    try:
        holder: Any = torch._library.simple_registry.singleton.find(qualified_name).fake_impl
        ours, register = torch._library.utils.Kernel(function, "op_builder"), holder.register
        holder.kernels.append(ours)
    except AttributeError:
        torch.library.register_fake(qualified_name, function, lib=library)
        return

    def replace(*args: Any, **kwargs: Any) -> Any:
        if ours in holder.kernels:
            holder.kernels.remove(ours)
        return register(*args, **kwargs)

    holder.register = replace


def users_fake(qualified_name: str) -> Callable[..., Any] | None:
    kernel: Any = torch._library.simple_registry.singleton.find(qualified_name).fake_impl.kernel
    return kernel if kernel and kernel.source != "op_builder" else None


def cannot_trace(overload: Any, why: str) -> Exception:
    """What makes `torch.compile` break its graph and run the op as it is."""
    error: Exception = torch._subclasses.fake_tensor.UnsupportedOperatorException(overload)
    error.args = (why,)
    return error


def pending_sizes() -> list[Any]:
    """The data-dependent numbers that tracing has made, and expects to find in the current op's results."""
    shapes = getattr(torch.library.get_ctx(), "_shape_env", None)
    return getattr(shapes, "pending_fresh_unbacked_symbols", [])


def symbols_in(size: Any) -> tuple[Any, set[Any]]:
    """A traced size's expression, and the data-dependent numbers in it."""
    if not isinstance(size, torch.SymInt):
        return size, set()
    return size.node.expr, set(torch.fx.experimental.symbolic_shapes.free_unbacked_symbols(size))


def forget_sizes(fake: Any) -> None:
    fake.item_memo = fake.nonzero_memo = None


def usual_call(thing: Any) -> Callable[..., Any]:
    """What calling an op object does in torch, whatever class it has been given."""
    usual: Any = torch._ops.OpOverload if isinstance(thing, torch._ops.OpOverload) else torch._ops.OpOverloadPacket
    return MethodType(usual.__call__, thing)


def own_class(thing: Any) -> Any:
    """Give an op object a class of its own, whose `__call__` can then be replaced."""
    usual = type(thing)
    thing.__class__ = type(usual.__name__, (usual,), {"__module__": usual.__module__})
    return type(thing)


def name_in_graphs(thing: Any, path: str) -> None:
    """FX, Inductor and torch.export spell an op as `torch.ops.` and this path, then its name."""
    thing.__module__ = f"torch._ops.{path}"


# Symbols and layouts

_BUMP_VERSION = "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE"
# c10::impl::raw_local_dispatch_key_set: a thread's included and excluded keys, XORed with the defaults.
_LOCAL_KEYS = b"_ZN3c104impl26raw_local_dispatch_key_setE"
_REGISTERED_KERNEL = "_ZNK3c104impl13OperatorEntry23getKernelForDispatchKeyENS_11DispatchKeyE"
_HAS_CALLBACKS = "_ZN2at12hasCallbacksEv"
FUNCTIONS = (
    "_ZN2at4impl27torch_function_mode_enabledEv",
    _HAS_CALLBACKS,
    "aoti_torch_grad_mode_is_enabled",
    "_ZNK3c1010TensorImpl13requires_gradEv",
    _REGISTERED_KERNEL,
    "_Z16THPVariable_WrapRKN2at10TensorBaseE",
)
# In the order of `op_builder::DType`.
_DTYPES = (
    "- bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64 complex128 "
    "float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2 complex32"
)
DEVICES = ("cpu", "cuda", "xpu")


@cache
def libraries() -> ctypes.PyDLL:
    """A handle through which the symbols of all of torch's libraries are found."""
    return ctypes.PyDLL(_C.__file__)


def address_of(library: ctypes.CDLL, symbol: str) -> int:
    """Raises ValueError if it is missing."""
    return ctypes.addressof(ctypes.c_char.in_dll(library, symbol))


def bump_version() -> int | None:
    """The address of the function that marks a tensor as written, which the stable ABI lacks."""
    return address_of(libraries(), _BUMP_VERSION) if hasattr(libraries(), _BUMP_VERSION) else None


def _bits(*keys: Any) -> int:
    found = 0
    for key in keys:
        found |= _C.DispatchKeySet(key).raw_repr()
    return found


@cache
def plain_keys(device: str) -> tuple[int, int]:
    """The dispatch keys that a dense tensor on the device must have, and those that it may have."""
    name = device.upper()
    own, autograd, autocast = (getattr(Key, f"{prefix}{name}") for prefix in ("", "Autograd", "Autocast"))
    return _bits(own), _bits(own, autograd, autocast, Key.ADInplaceOrView)


@cache
def plain_key_sets(device: str) -> frozenset[int]:
    """Each set of keys that `plain_keys` allows."""
    required, allowed = plain_keys(device)
    found = {required}
    for bit in (1 << place for place in range(64) if allowed >> place & 1):
        found |= {keys | bit for keys in found}
    return frozenset(found)


@cache
def watched_keys(device: str) -> tuple[int, ...]:
    """Each key at which a user's kernel would see a call on plain tensors."""
    own = (f"{prefix}{device.upper()}" for prefix in ("", "Autograd", "Autocast"))
    composite = "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    return tuple(int(getattr(Key, name)) for name in (*own, "Autograd", "ADInplaceOrView", "BackendSelect", *composite))


@contextmanager
def _memory() -> Iterator[Callable[[int, int], list[int]]]:
    """A function of (address, count) that reads words. A bad address raises OSError, and does not crash."""
    descriptor = os.open("/proc/self/mem", os.O_RDONLY)
    try:
        yield lambda address, count: array("Q", os.pread(descriptor, 8 * count, address)).tolist()
    finally:
        os.close(descriptor)


def _offsets() -> tuple[int, int, int]:
    """Where a tensor object has its `at::Tensor`, and where a `TensorImpl` has its dispatch keys and its storage."""
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch(), _C._DisableFuncTorch():
        sample: Any = torch.empty(1, device="cpu")
        impl, keys, storage = sample._cdata, _C._dispatch_keys(sample).raw_repr(), sample.untyped_storage()._cdata
    local, key = address_of(libraries(), _LOCAL_KEYS.decode()), Key.ZeroTensor
    with _memory() as read:
        with _C._IncludeDispatchKeyGuard(key):
            included = read(local, 2)[0]
        with _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(key)):
            excluded = read(local, 2)[1]
        header, fields = read(id(sample), 4), read(impl, 26)
    if header[1] != id(torch.Tensor) or not included & excluded & _bits(key):
        raise ValueError("another layout")
    return 8 * header.index(impl), 8 * fields.index(keys), 8 * fields.index(storage)


@cache
def direct_words() -> tuple[bytes, object] | None:
    """`struct Internals` of detail/python.h, and what it points into. None where calls cannot be direct."""
    try:
        functions, offsets = [address_of(libraries(), symbol) for symbol in FUNCTIONS], _offsets()
        no_level, forward_ad = -1, vars(torch.autograd.forward_ad)
        if not bump_version() or "_current_level" not in forward_ad:
            return None
        types = torch.Tensor, torch.nn.Parameter, int, float, str, list, tuple, torch.dtype
        dtypes = tuple(getattr(torch, name, None) for name in _DTYPES.split())
        objects = None, True, False, RuntimeError, *types, dtypes, forward_ad, sys.intern("_current_level"), no_level
        any_plain = plain_keys("cpu")[1] | plain_keys("cuda")[1] | plain_keys("xpu")[1]
        # Inference mode takes this key from a thread's included ones.
        masks = _bits(Key.ADInplaceOrView), _bits(Key.AutogradCPU), any_plain, *plain_keys("cpu")
    except (AttributeError, OSError, OverflowError, ValueError, TypeError):
        return None
    symbol = array("B", _LOCAL_KEYS + b"\0")
    words = array("Q", [*map(id, objects), *offsets, *masks, symbol.buffer_info()[0], *functions])
    return words.tobytes(), (objects, symbol)


class Registrations(Record):
    """An op's entry in the dispatcher, and the kernel that it has for each watched key."""

    entry: int
    kernels: dict[int, int]


def registrations(overload: Any, own_keys: Sequence[Any]) -> Registrations | None:
    """Ask right after an op is defined, when it has kernels only for `own_keys`."""
    name = overload._schema.name.encode()
    try:
        with _memory() as read:
            # The Python object points to an OperatorHandle, that to the entry, and the entry starts with its name.
            (entry,) = read(read(id(overload._handle), 3)[2], 1)
            text, length = read(entry, 2)
            if length != len(name) or not array("Q", read(text, length // 8 + 1)).tobytes().startswith(name):
                return None
        ask = libraries()[_REGISTERED_KERNEL]
    except (AttributeError, OSError, OverflowError, ValueError):
        return None
    ask.restype, ask.argtypes = ctypes.c_void_p, (ctypes.c_void_p, ctypes.c_uint16)
    kernels = {int(key): ask(entry, int(key)) for key in own_keys}
    return Registrations(entry, kernels) if all(kernels.values()) else None


class _ThreadKeys(threading.local):
    def __init__(self) -> None:
        self.keys = _view(address_of(libraries(), _LOCAL_KEYS.decode()), 16).cast("Q")


class Views(Record):
    """What live/python_gate.py reads. A look at memory takes a tenth of the time of asking torch's Python bindings."""

    # By a `TensorImpl`'s address in words, its dispatch keys.
    keys: memoryview
    # Its `keys` are the calling thread's included and excluded ones, where they differ from the defaults.
    thread: _ThreadKeys
    harmful_included: int
    autograd_keys: int
    function_mode_enabled: Callable[[], bool]
    has_callbacks: Callable[[], bool]
    # Of an op's entry and a key: the kernel that is registered there.
    kernel: Callable[[int, int], int | None]
    entry_size: int

    def entry(self, address: int) -> memoryview:
        """The part of an op's entry that changes whenever a kernel is registered or removed."""
        return _view(address, self.entry_size)


def _view(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def _entry_size() -> int:
    """An entry has its dispatch table, and after that the number of keys that have kernels. A spare op shows where."""
    namespace = f"op_builder_probe_{threading.get_ident()}"
    library, seen = torch.library.Library(namespace, "FRAGMENT"), []
    try:
        library.define("probe(Tensor x) -> ()")
        if not (known := registrations(getattr(torch.ops, namespace).probe.default, ())):
            raise ValueError("another layout")
        with _memory() as read:
            for key in ("CPU", "Autograd", "AutocastCPU"):
                library.impl("probe", torch.library.fallthrough_kernel, key)
                seen.append(read(known.entry, 2048))
    finally:
        library._destroy()
    counter = list(zip(*seen, strict=True)).index((1, 2, 3))
    if seen[1][:counter] == seen[2][:counter] or counter < 256:
        raise ValueError("another layout")
    return 8 * (counter + 1)


def views() -> Views | None:
    """None where calls cannot be direct."""
    return _views() if direct_words() else None


@cache
def _views() -> Views | None:
    try:
        entry_size, function_mode_enabled = _entry_size(), _C._is_torch_function_mode_enabled
    except (AttributeError, OSError, ValueError):
        return None
    has_callbacks, kernel = libraries()[_HAS_CALLBACKS], libraries()[_REGISTERED_KERNEL]
    has_callbacks.restype = ctypes.c_bool
    kernel.restype, kernel.argtypes = ctypes.c_void_p, (ctypes.c_void_p, ctypes.c_uint16)
    masks = ~_bits(Key.ADInplaceOrView), _bits(Key.AutogradCPU)
    keys = _view(_offsets()[1], 2**60).cast("Q")
    return Views(keys, _ThreadKeys(), *masks, function_mode_enabled, has_callbacks, kernel, entry_size)
