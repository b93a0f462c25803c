"""The process in which NVRTC runs, so that a compile can be ended, and cannot crash the program that asked for it.

It is run as a script, and imports little, since its start is part of a first compile. Its standard input is a socket,
over which it sends what NVRTC can build for, and then a reply for each job.
"""

from __future__ import annotations

import _thread
import ctypes
import marshal
import os
import select
import sys

IDLE_SECONDS = 10


def _architectures(nvrtc: ctypes.CDLL) -> list[int]:
    count = ctypes.c_int()
    nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    found = (ctypes.c_int * count.value)()
    nvrtc.nvrtcGetSupportedArchs(found)
    return list(found)


def _product(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    if nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size)) or not size.value:
        return b""
    buffer = ctypes.create_string_buffer(size.value)
    nvrtc[f"nvrtcGet{what}"](program, buffer)
    return buffer.raw


def _symbol(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, name: bytes) -> str:
    found = ctypes.c_char_p()
    nvrtc.nvrtcGetLoweredName(program, name, ctypes.byref(found))
    return (found.value or b"").decode()


def _compile(nvrtc: ctypes.CDLL, file: bytes, text: bytes, flags: list[bytes], names: list[bytes]) -> dict[str, object]:
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), text, file, 0, None, None)
    for name in names:
        nvrtc.nvrtcAddNameExpression(program, name)
    status = nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags))
    log = _product(nvrtc, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
    reply: dict[str, object] = {"has_failed": bool(status), "log": log, "cubin": b"", "ptx": b"", "symbols": []}
    if not status:
        reply["cubin"] = _product(nvrtc, program, "CUBIN")
        reply["ptx"] = _product(nvrtc, program, "PTX").rstrip(b"\0")
        reply["symbols"] = [_symbol(nvrtc, program, name) for name in names]
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return reply


def _end_with_parent() -> None:
    """The socket closes however the parent ends, even in the middle of a compile."""
    watcher = select.poll()
    watcher.register(0, select.POLLHUP)
    watcher.poll()
    os._exit(0)


def main(library: str, builtins: str) -> None:
    os.closerange(3, 2**16)
    _thread.start_new_thread(_end_with_parent, ())
    with open(0, "rb") as jobs, open(0, "wb", closefd=False) as replies:

        def send(reply: dict[str, object] | list[int] | str) -> None:
            replies.write(marshal.dumps(reply))
            replies.flush()

        try:
            ctypes.CDLL(builtins)
            nvrtc = ctypes.CDLL(library)
        except OSError as error:
            return send(str(error))
        send(_architectures(nvrtc))
        while select.select([jobs], [], [], IDLE_SECONDS)[0]:
            folder, *job = marshal.load(jobs)
            os.chdir(folder)
            # The front end prints the headers that it reads to stderr, and not to the log.
            with open(f"{os.getpid()}.stderr", "w+b") as file:
                os.dup2(file.fileno(), 2)
                reply = _compile(nvrtc, *job)
                file.seek(0)
                reply["printed"] = file.read()
            os.dup2(1, 2)
            os.chdir("/")
            send(reply)


if __name__ == "__main__":
    main(*sys.argv[1:])
