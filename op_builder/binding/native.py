"""Left for the loader, which still calls it. `live.binary` attaches a library."""

import ctypes


def attach(library: ctypes.CDLL) -> None:
    pass
