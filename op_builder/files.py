"""The cache's root folder, content digests, atomic writes, and the memory for slow probes."""

from __future__ import annotations

import hashlib
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

from op_builder import console, options, shapes
from op_builder.errors import Unavailable

T = TypeVar("T")

# Everything op-builder writes, and so all that it ever deletes, lies in this one folder of `cache_dir`.
ROOT_NAME = "op-builder-1"
# Looking a digest up by the file's stamp beats hashing from about this size.
_LARGE = 256 * 1024
# Two writes within one tick of the filesystem's clock leave the same stamp.
CLOCK_TICK_NS = 20_000_000
# Some filesystems, such as Lustre, count whole seconds, and FAT counts in twos.
_COARSE_TICK_NS = 2_000_000_000
# The cache can be removed at any moment, and with it a folder that was just made.
_ATTEMPTS = 4


class Damaged(Exception):
    """A stored thing cannot be used. The text says why."""


def _is_default_cache() -> bool:
    return bool(options.cache_dir == options._default("cache_dir"))


def _check_private(folder: str, status: os.stat_result) -> None:
    foreign = status.st_uid not in (0, os.geteuid())
    if (foreign or status.st_mode & 0o022) and not options.trust_cache:
        problem = (
            f"the cache {folder} {f'belongs to user {status.st_uid}' if foreign else 'can be written by other users'}, "
            "and ops loaded from it run as you. Remove it, choose another cache_dir, or set OP_BUILDER_TRUST_CACHE=1."
        )
        if _is_default_cache():
            raise Unavailable(problem)
        console.warn_once(problem)


def cache_root() -> str:
    """The cache's folder, which need not exist. Refuses or warns if other users could have put code in it."""
    parent = str(options.cache_dir)
    root = os.path.join(parent, ROOT_NAME)
    with suppress(OSError):
        if parent.endswith(f"/op_builder-{os.geteuid()}"):  # anyone could have made this one, in /tmp
            _check_private(parent, os.lstat(parent))
        _check_private(root, os.stat(root))
    return root


def withheld_permissions(path: str) -> int:
    """Whoever may not write to the cache's root may write to nothing in it, whatever the umask."""
    root, found, _ = f"{path}/".rpartition(f"/{ROOT_NAME}/")
    try:
        return 0o022 & ~os.stat(root + found).st_mode if found else 0
    except OSError:
        return 0o022


def make_folder(path: str, mode: int = 0o777) -> None:
    """`os.makedirs`, but in the cache with its permissions, even if the cache was removed a moment ago."""
    parent, name = os.path.split(path := os.path.abspath(path))
    if name == ROOT_NAME:
        mode = 0o700 if _is_default_cache() else 0o755
    for attempts_left in reversed(range(_ATTEMPTS)):
        if os.path.isdir(path):
            return
        make_folder(parent, 0o755 if name == ROOT_NAME else 0o777)
        try:
            os.mkdir(path, mode & ~withheld_permissions(parent))
        except (FileExistsError, FileNotFoundError):  # someone else made it, or removed its parent
            if not attempts_left and not os.path.isdir(path):
                raise


def cache_folder(*parts: str) -> str:
    """Create a folder in the cache."""
    path = os.path.join(cache_root(), *parts)
    make_folder(path)
    return path


def opener(path: str, flags: int) -> int:
    """For `open`, to create a file with the permissions of its place."""
    return os.open(path, flags, 0o666 & ~withheld_permissions(path))


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()


def write(path: str, data: bytes | str) -> None:
    """Replace a file in one step, creating its folder."""
    partial = f"{path}.{os.urandom(6).hex()}.partial"
    for attempts_left in reversed(range(_ATTEMPTS)):
        make_folder(os.path.dirname(os.path.abspath(path)))
        try:
            with open(partial, "wb", opener=opener) as file:
                file.write(encode(data) if isinstance(data, str) else data)
            os.replace(partial, path)
            return
        except FileNotFoundError:
            if not attempts_left:
                raise
        finally:
            with suppress(OSError):
                os.unlink(partial)


def check_shape(value: object, shape: object) -> None:
    """Raises `Damaged` unless a value from JSON has this shape, which `shapes` defines."""
    if (place := shapes.misfit(value, shape)) is not None:
        raise Damaged(f"its {place.lstrip('/') or 'content'} is missing or of the wrong type")


def parse_json(data: bytes, shape: object) -> Any:
    """All stored JSON is read through this. Raises `Damaged`, and nothing else."""
    try:
        text = data.decode(json.detect_encoding(data))
        if shapes.is_too_deep(text):
            raise Damaged("it is nested too deeply")
        value = json.loads(text)
    except ValueError as error:
        raise Damaged(f"it is not JSON: {error}") from None
    check_shape(value, shape)
    return value


def read_json(path: str, shape: object, default: Any = None) -> Any:
    """For files that can be done without: `default` if it is missing or damaged."""
    try:
        return parse_json(read(path), shape)
    except (OSError, Damaged):
        return default


def children(folder: str) -> list[str]:
    """The paths in a folder; none if it is missing, or was removed a moment ago."""
    try:
        return [os.path.join(folder, name) for name in sorted(os.listdir(folder))]
    except OSError:
        return []


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def key_of(*values: object) -> str:
    """A short name for JSON-like values."""
    return sha256(json.dumps(values, sort_keys=True).encode())[:24]


def stamp(path: str) -> tuple[int, int, int, int] | None:
    """What changes whenever a file does. It holds the ctime, which no tool can set back."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_ctime_ns, status.st_mtime_ns, status.st_ino


def _time_to_settle(found: tuple[int, ...]) -> int:
    changed = found[1]
    tick = CLOCK_TICK_NS if changed % 1_000_000_000 else _COARSE_TICK_NS + CLOCK_TICK_NS
    return min(tick, changed + tick - time.time_ns())


def is_settled(found: tuple[int, ...] | None) -> bool:
    """Whether a write from now on must give the file another stamp than this one."""
    return not found or _time_to_settle(found) <= 0


def wait_until_settled(found: tuple[int, ...] | None) -> None:
    """Takes one tick of the filesystem's clock at most, even if that clock is ahead of this machine's."""
    if found:
        time.sleep(max(0, _time_to_settle(found)) / 1e9)


def hash_file(path: str) -> str:
    hasher = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(_LARGE):
            hasher.update(block)
    return hasher.hexdigest()


def digest(path: str) -> str | None:
    """The SHA-256 of a file, or None if there is no such file."""
    found = stamp(path)
    try:
        if found and found[0] > _LARGE and is_settled(found):
            return remembered(("digest", path, found), lambda: hash_file(path))
        return hash_file(path)
    except OSError:
        return None


def remembered(question: object, probe: Callable[[], T], holds: Callable[[T], bool] = lambda answer: True) -> T:
    """The JSON answer of a slow probe, from the cache if the same question was asked before."""
    name = key_of("probe", question) + ".json"
    stored = read_json(os.path.join(cache_root(), "probes", name), {"check": str, "answer": object})
    # The check covers the question too, so that an answer can only be one that this probe gave.
    if stored and stored["check"] == key_of(name, stored["answer"]) and holds(stored["answer"]):
        return cast("T", stored["answer"])
    fresh = probe()
    with suppress(OSError):
        write(os.path.join(cache_folder("probes"), name), json.dumps({"check": key_of(name, fresh), "answer": fresh}))
    return fresh
