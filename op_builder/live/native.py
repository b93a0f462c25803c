"""The native runtime, csrc/runtime, and the mangled symbols and memory layouts of torch's that it relies on.

Those are probed. If one is missing or differs, or the runtime was not built, the plain path serves every call. Each
function here is given a piece of that path, and returns what takes the usual call in its place.
"""

from __future__ import annotations

import atexit
import ctypes
import importlib
import os
import sys
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from op_builder.live import internals
from op_builder.live.internals import Key, address_of, bits, libraries, plain_keys
from op_builder.plan import DTYPES
from op_builder.schema import BASES, Argument, Signature
from op_builder.structs import Struct

Kernel = Callable[..., Any]

_C: Any = torch._C
_MODULE, _INTERFACE = "op_builder._runtime", 4
# c10::impl::raw_local_dispatch_key_set: a thread's included and excluded keys, XORed with the defaults.
_LOCAL_KEYS = "_ZN3c104impl26raw_local_dispatch_key_setE"
_FUNCTIONS = (
    internals.BUMP_VERSION,
    "_ZN2at4impl27torch_function_mode_enabledEv",
    "_ZN2at12hasCallbacksEv",
    "aoti_torch_grad_mode_is_enabled",
    "_ZNK3c1010TensorImpl13requires_gradEv",
    "_ZNK3c104impl13OperatorEntry23getKernelForDispatchKeyENS_11DispatchKeyE",
    "_Z16THPVariable_WrapRKN2at10TensorBaseE",
)


@contextmanager
def _memory() -> Iterator[Callable[[int, int], list[int]]]:
    """A function of (address, count) that reads words. A bad address raises OSError, and does not crash."""
    descriptor = os.open("/proc/self/mem", os.O_RDONLY)
    try:
        yield lambda address, count: array("Q", os.pread(descriptor, 8 * count, address)).tolist()
    finally:
        os.close(descriptor)


def _layout() -> tuple[int, ...]:
    """Raises ValueError if it is not as expected. The offsets, in bytes, of:

    - the `at::Tensor` in a tensor object;
    - a `TensorImpl`'s dispatch keys, storage, count of owners, first element, number of elements, and traits, which
      start with its dtype;
    - a storage's size.

    Last comes the bit of the traits that is set in a contiguous tensor.
    """
    local, key = address_of(libraries(), _LOCAL_KEYS), Key.ZeroTensor
    plainly = _C.DisableTorchFunction(), _C._DisableTorchDispatch(), _C._DisableFuncTorch()
    with plainly[0], plainly[1], plainly[2], torch.inference_mode(False), _memory() as read:
        sample: Any = torch.empty(1009, dtype=torch.float32, device="cpu").as_strided((7, 11), (11, 1), 131)
        integers = torch.empty(1, dtype=torch.int16, device="cpu")
        impl, keys, storage = sample._cdata, _C._dispatch_keys(sample).raw_repr(), sample.untyped_storage()._cdata
        impls = impl, integers._cdata, sample._base._cdata
        owners = internals.count_owners(sample), internals.count_owners(sample._base)
        with _C._IncludeDispatchKeyGuard(key):
            included = read(local, 2)[0]
        with _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(key)):
            excluded = read(local, 2)[1]
        keyset = _C._dispatch_keys(sample)
        in_keyset = read(read(id(keyset), 3)[2], 1)[0]
        header, capacity = read(id(sample), 4), read(storage, 10).index(1009 * 4)
        fields, of_integers, of_base = (read(each, 26) for each in impls)
        sample.t_()  # in place, since the unused bits beside the one that is sought differ from tensor to tensor
        of_turned = read(impl, 26)
    traits = fields.index(keys) - 1
    contiguous_bit = fields[traits] & ~of_turned[traits]
    if (
        header[1] != id(torch.Tensor)
        or in_keyset != keys
        or not included & excluded & bits(key)
        or contiguous_bit.bit_count() != 1
        or fields[traits] & 0xFFFF != internals.code_of("float32")
        or of_integers[traits] & 0xFFFF != internals.code_of("int16")
        or (fields[1] & 0xFFFFFFFF, of_base[1] & 0xFFFFFFFF) != owners
    ):
        raise ValueError("a tensor has another layout")
    words = header.index(impl), traits + 1, fields.index(storage), 1, fields.index(131), fields.index(77), traits
    return (*(8 * word for word in (*words, capacity)), contiguous_bit)


def _attach(module: Any) -> bool:
    dtypes = tuple(getattr(torch, name, None) for name in DTYPES)
    item_sizes = bytearray(256)  # by torch's code
    for name, dtype in zip(DTYPES, dtypes, strict=True):
        if dtype and (code := internals.code_of(name)) is not None:
            item_sizes[code] = dtype.itemsize
    forward_mode = vars(torch.autograd.forward_ad), sys.intern("_current_level"), -1
    modes = _C._len_torch_function_stack, _C._pop_torch_function_stack, _C._push_on_torch_function_stack
    any_plain = plain_keys("cpu")[1] | plain_keys("cuda")[1] | plain_keys("xpu")[1]
    is_attached: bool = module.attach(
        (torch.Tensor, torch.nn.Parameter, torch.dtype, _C.DispatchKeySet, dtypes, *forward_mode, *modes),
        _layout(),
        # Inference mode takes the first of these from a thread's included keys.
        (bits(Key.ADInplaceOrView), bits(Key.AutogradCPU), any_plain, plain_keys("cpu")),
        bytes(item_sizes),
        _LOCAL_KEYS.encode(),
        (libraries()._handle, *(address_of(libraries(), symbol) for symbol in _FUNCTIONS)),
    )
    return is_attached


@cache
def _found() -> tuple[Any, str]:
    try:
        module = importlib.import_module(_MODULE)
    except ImportError as error:
        return None, f"{error}. Install op-builder again, with a C++ compiler and Python's headers"
    if module.INTERFACE != _INTERFACE:
        return None, "it was built from other sources. Install op-builder again"
    try:
        if not _attach(module):
            raise ValueError("a function of its stable ABI is missing")
    except (AttributeError, OSError, OverflowError, ValueError, TypeError) as error:
        return None, f"it does not know torch {torch.__version__}: {error}"
    atexit.register(module.exiting)
    return module, ""


def runtime() -> Any:
    """The extension module, or None."""
    return _found()[0]


def why_absent() -> str:
    return _found()[1]


def _unbound(part: Any) -> Any:
    return _unbound(part.func) if isinstance(part, partial) else part


def hide_from_dynamo(*parts: Any) -> None:
    """The runtime calls these with no frame of ours above them."""
    for part in map(_unbound, parts):
        if callable(part):
            internals.hide_from_dynamo(part if hasattr(part, "__code__") else part.__call__)


def hook(authors: Kernel) -> Kernel:
    """As a part for `quick`. Hiding a decorator's code would hide each other function that has that decorator."""
    is_undecorated = getattr(_unbound(authors), "__closure__", True) is None
    return authors if is_undecorated else lambda *values: authors(*values)


def _kind(argument: Argument, is_written: bool = False) -> bytes:
    letter = "c" if argument.on_host else BASES[argument.base].letter
    return f"{argument.wrappers[::-1]}{letter}{'*' * argument.strided}{'!' * is_written}".encode()


def function(plain: Kernel, library: ctypes.CDLL, signature: Signature, fills: bool, unkept: Kernel) -> Kernel:
    if not runtime() or not signature.can_be_direct:
        return plain
    own, name = signature.native(fills), signature.function
    lent = address_of(library, f"op_builder_lent_{name}") if hasattr(library, f"op_builder_lent_{name}") else 0
    # Only a binary that is lent its tensors needs their device checked.
    gpu = (ctypes.c_char_p.in_dll(library, "op_builder_device_2").value or b"").decode() if lent else "cuda"
    kinds = tuple(_kind(each, each.mutated and at < len(signature.arguments)) for at, each in enumerate(own.arguments))
    addresses = address_of(library, f"op_builder_kernel_{name}"), lent
    keys = plain_keys(gpu if gpu in internals.DEVICES else "cpu")
    return quick("function", plain, *addresses, keys, kinds, tuple(map(_kind, own.results)), unkept)


class Entry(Struct):
    """An op's entry in the dispatcher, and by key the kernels that it was defined with."""

    address: int
    kernels: dict[int, int]

    def has_kernel(self, key: int) -> bool:
        return bool(runtime().registered_kernel(self.address, key))


def entry_of(overload: Any, own_keys: Sequence[str]) -> Entry | None:
    """Ask right after an op is defined, when it has kernels for `own_keys`."""
    if not runtime():
        return None
    name = overload._schema.name.encode()
    try:
        with _memory() as read:
            # The Python object points to an OperatorHandle, that to the entry, and the entry starts with its name.
            (address,) = read(read(id(overload._handle), 3)[2], 1)
            text, length = read(address, 2)
            if length != len(name) or not array("Q", read(text, length // 8 + 1)).tobytes().startswith(name):
                return None
    except (AttributeError, OSError, OverflowError, ValueError):
        return None
    kernels = {key: runtime().registered_kernel(address, key) for key in (int(getattr(Key, n)) for n in own_keys)}
    return Entry(address, kernels) if all(kernels.values()) else None


@cache
def _watched_keys(device: str) -> tuple[int, ...]:
    """Each key at which a user's kernel would see a call on plain tensors. The first three count in partners too."""
    name, composite = device.upper(), "CompositeExplicitAutograd"
    names = name, "Autograd", f"Autocast{name}", f"Autograd{name}", "ADInplaceOrView", "BackendSelect", composite
    return tuple(int(getattr(Key, each)) for each in (*names, f"{composite}NonFunctional"))


def gate(
    plain: Kernel,
    recorded: Kernel | None,
    signature: Signature,
    entries: Sequence[Entry | None],
    targets: Mapping[str, tuple[Kernel, Kernel | None]],
    without_tensors: str,
) -> Kernel:
    """`entries` are the op's own and its partners'. `targets` has, for each device type, what runs a call, and what
    runs one that needs a gradient."""
    known = [each for each in entries if each]
    if not targets or len(known) < len(entries) or not signature.can_be_direct:
        return plain
    parameters = tuple((each.name, _kind(each), *[each.default] * each.has_default) for each in signature.arguments)
    routes = tuple(
        (plain_keys(device), *runs, keys := _watched_keys(device), tuple(known[0].kernels.get(k, 0) for k in keys))
        for device, runs in targets.items()
    )
    default = list(targets).index(without_tensors) if without_tensors in targets else -1
    addresses = tuple(each.address for each in known)
    hide_from_dynamo(*(run for run, _ in targets.values()))
    return quick("gate", plain, recorded, parameters, signature.positional, routes, default, addresses)


def quick(kind: str, plain: Kernel, *parts: object) -> Kernel:
    """`kind` names a class of csrc/runtime, which says what its `parts` are."""
    if not runtime():
        return plain
    hide_from_dynamo(plain, *parts)
    made: Kernel = getattr(runtime(), kind)(plain, *parts)
    return made
