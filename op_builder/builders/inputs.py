"""What steers a build from outside its sources: the paths in its flags, and the user's variables."""

from __future__ import annotations

import os
from collections.abc import Sequence

from op_builder.accelerator import host
from op_builder.plan import FILE_FLAGS, FOLDER_FLAGS, HEADERS, LINK_INPUTS, OURS

_FLAG_VARIABLES = ("CFLAGS", "CXXFLAGS", "LDFLAGS", "NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS")
# The tools read these by themselves, or they choose a library whose headers are not hashed.
_OTHER_VARIABLES = (
    *host.SEARCH_VARIABLES,
    *host.PROGRAM_VARIABLES,
    *("LIBRARY_PATH", "LD_RUN_PATH", "LDEMULATION", "GNUTARGET"),
    *("CCC_OVERRIDE_OPTIONS", "HIP_DEVICE_LIB_PATH", "ICPXCFG"),
    *("INCLUDES", "SYSTEM_INCLUDES", "LIBRARIES", "CUDAFE_FLAGS", "PTXAS_FLAGS"),  # nvcc.profile adds to them
    *("MKLROOT", "DNNLROOT", "CUDNN_HOME", "CUDNN_PATH"),
)


class Folders:
    """Gives each folder that a plan reads from a label, in the order that they come up."""

    def __init__(self, root: str) -> None:
        self.root, self.labels = root, {HEADERS: OURS}

    def folder(self, path: str, role: str) -> str:
        absolute = os.path.abspath(os.path.join(self.root, path))
        self.labels.setdefault(absolute, f"{role}{len(self.labels) - 1}")
        return absolute

    def file(self, path: str, role: str) -> tuple[str, str]:
        """(absolute path, ref)"""
        folder, name = os.path.split(path)
        folder = self.folder(folder, role)
        return os.path.join(folder, name), f"{self.labels[folder]}/{name}"

    def flags(self, words: Sequence[str]) -> tuple[str, ...]:
        """With each path that the compiler reads made absolute, and an item of its own."""
        result = [""]
        for word in words:
            if result[-1].startswith("-X") and word.startswith("-"):  # one word, for another tool
                result.append(word)
            elif result[-1] in FOLDER_FLAGS:
                result.append(self.folder(word, "include"))
            elif result[-1] in FILE_FLAGS or (word.endswith(LINK_INPUTS) and not word.startswith("-")):
                is_here = word.startswith("/") or os.path.exists(os.path.join(self.root, word))
                result.append(self.file(word, "include")[0] if is_here else word)
            elif flag := next((flag for flag in FOLDER_FLAGS if word.startswith(flag) and word != flag), None):
                result += [flag, self.folder(word[len(flag) :].removeprefix("="), "include")]
            else:
                result.append(word)
        return tuple(result[1:])


def environment() -> dict[str, tuple[str, ...]]:
    found = {name: tuple(host.split_variable(name)) for name in _FLAG_VARIABLES if os.environ.get(name)}
    found |= {name: (os.environ[name],) for name in _OTHER_VARIABLES if os.environ.get(name)}
    return found
