"""Precompiled headers change how long a compile takes, and nothing else."""

import itertools
import os
import random

import pytest

import op_builder
from op_builder import files, options
from op_builder.accelerator import nvrtc, runtime
from op_builder.build.rtc import leading, pool, precompiled
from op_builder.build.rtc.program import Program
from tests.device.support import device_op, machine_code
from tests.support import unique_name

KERNEL = "__global__ void k(int* out) { out[0] = lib::value(), out[1] = lib::kMode, out[2] = N; }\n"
MAIN = """#pragma once
#include <lib/value.h>
namespace lib {
#if defined(OTHER) || \\
    MODE > 0  // N
#include <lib/more.h>
#else
constexpr int kMode = 0;
#endif
template <int N> struct Breaks {};
}
"""


@pytest.fixture(autouse=True)
def can_precompile():
    if runtime.numbers(nvrtc.require().version) < (12, 8):
        pytest.skip("needs NVRTC 12.8")


class Library:
    """A package of headers as pip installs it, and an op that uses it."""

    def __init__(self, root):
        self.root, self.name, self.is_specialised = root, unique_name(), True
        self.write("site/lib-1.dist-info/RECORD", "lib/include/lib/main.h,,\n")
        self.write("site/lib/include/lib/main.h", MAIN)
        self.write("site/lib/include/lib/more.h", "constexpr int kMode = MODE;\n")
        self.set_value("site/lib/include", 1)
        self.write("own/unrelated.h", "")
        self.write("op.cu", f"// A comment.\n#include <lib/main.h>\n{KERNEL}")

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)
        # A build starts again if one of a library's headers is as new as itself.
        files.wait_until_settled(files.stamp(str(self.root / name)))
        return self.root / name

    def set_value(self, folder, value):
        text = f"#pragma once\nnamespace lib {{ inline int value() {{ return {value:4}; }} }}\n"
        return self.write(f"{folder}/lib/value.h", text)

    def builder(self, **defines):
        more = {"sources": ["op.cu"], "include_paths": ["own"], "pip_packages": ["lib"], "defines": {"N": 1, **defines}}
        if self.is_specialised:
            more |= {"specialize": lambda *_: {"SET": 1}, "specializations": [{"SET": 1}]}
        return device_op("", ["k"], name=self.name, root=self.root, **more)


@pytest.fixture
def library(tmp_path, monkeypatch):
    made = Library(tmp_path / "a b")
    monkeypatch.syspath_prepend(made.root / "site")
    return made


def expected(value, mode, n):
    source = f"__global__ void k(int* out) {{ out[0] = {value}, out[1] = {mode}, out[2] = {n}; }}"
    return machine_code(device_op(source, ["k"]))


@pytest.fixture
def steps(monkeypatch):
    """Gives what NVRTC has done since it was last asked."""
    done, compile = [], pool.Worker.compile

    def noting(*args):
        reply = compile(*args)
        done.append("made" if reply.has_precompiled else "used" if "using precompiled" in reply.log else "plain")
        return reply

    monkeypatch.setattr(pool.Worker, "compile", noting)
    return lambda: [done.pop(0) for _ in list(done)]


def test_variants_ops_and_processes_share_them(library, steps):
    library.builder().build()
    assert steps() == ["made", "used"]
    while pool._idle:
        pool._idle.pop().end()
    # The new worker has used its memory in another way than the first had.
    device_op("#include <cuda_bf16.h>\n#include <cuda_fp8.h>\n__global__ void k() {}", ["k"]).build()
    assert steps() == ["plain"]
    library.name = unique_name()
    found = machine_code(library.builder(N=2))
    assert steps() == ["used"] and found == expected(1, 0, 2)


def test_an_op_with_one_binary_leaves_them_to_the_second_build(library, steps):
    library.is_specialised = False
    found = [machine_code(library.builder(N=n)) for n in (1, 2, 3)]
    assert steps() == ["plain", "made", "used", "used"] and found == [expected(1, 0, n) for n in (1, 2, 3)]


def test_a_first_build_without_them_never_means_another_program(library, tmp_path):
    """The headers, or the author's own stand-in for one, may test a macro."""
    library.is_specialised = False
    library.write("site/lib/include/lib/main.h", MAIN.replace("int N", "int"))
    hiding = "#pragma once\nnamespace lib { inline int value() {\n#if N > 1\nreturn 9;\n#endif\nreturn 8; } }\n"
    for number, (mode, is_hidden, n) in enumerate(itertools.product((0, 3), (False, True), (1, 2))):
        (library.root / "own/lib/value.h").unlink(missing_ok=True)
        if is_hidden:
            library.write("own/lib/value.h", hiding)
        with options.override(cache_dir=tmp_path / str(number)):
            found = machine_code(library.builder(N=n, **({"MODE": mode} if mode else {})))
        assert found == expected(7 + n if is_hidden else 1, mode, n)


def test_a_macro_that_the_headers_test_comes_before_them(library, steps):
    for mode, wanted in [(3, ["made", "made", "used"]), (4, ["made", "used"])]:
        found = machine_code(library.builder(MODE=mode))
        assert steps() == wanted and found == expected(1, mode, 1)
        steps()


def test_no_edit_is_missed(library):
    """NVRTC itself would miss each. These even keep the header's size and time."""
    # Once the author replaces one of them, the headers come after all macros, and N would break them.
    library.write("site/lib/include/lib/main.h", MAIN.replace("int N", "int"))
    draw, theirs, own = random.Random(0), 1, None
    for step, change in enumerate(draw.sample(["edit", "edit", "hide", "unhide", "touch", "macro"] * 2, 12), 2):
        path = library.root / "site/lib/include/lib/value.h"
        if change == "edit":
            before = path.stat()
            os.utime(library.set_value("site/lib/include", theirs := step), ns=(before.st_atime_ns, before.st_mtime_ns))
        elif change == "hide":
            library.set_value("own", own := step)
        elif change == "unhide":
            own = (library.root / "own/lib/value.h").unlink(missing_ok=True)
        elif change == "touch":
            os.utime(path, (step, step))
        n = step if change in ("macro", "touch") else 1
        assert machine_code(library.builder(N=n)) == expected(own or theirs, 0, n), change


def test_one_that_nvrtc_passes_over_or_that_is_damaged_is_made_again(library, steps, cache, monkeypatch):
    library.builder().build()
    with monkeypatch.context() as patch:
        job = Program.job
        patch.setattr(Program, "job", lambda self, at, text, flags, names: job(self, at, text, [*flags, "-DX"], names))
        library.builder(N=2).build()
    library.builder(N=3).build()
    (path,) = cache.glob("headers/nvrtc/*/*/*.pch")
    path.write_bytes(path.read_bytes()[:1000])
    library.builder(N=4).build()
    assert steps() == ["made", "used", "plain", "made", "used", "made", "used"]


@pytest.mark.parametrize("cause", ["a small cache", "a worker that cannot"])
def test_where_none_can_be_kept_the_program_means_the_same(library, steps, monkeypatch, cause):
    if cause == "a small cache":
        monkeypatch.setenv("OP_BUILDER_CACHE_LIMIT", "1GB")
    else:
        prepare = precompiled.Precompiled.prepare
        monkeypatch.setattr(precompiled.Precompiled, "prepare", lambda self, _, compile: prepare(self, None, compile))
    found = machine_code(library.builder(N=2, MODE=5))
    assert set(steps()) == {"plain"} and found == expected(1, 5, 2)


def test_targets_that_compile_at_once_use_the_callers_cache(library, tmp_path, cache):
    with options.override(cache_dir=tmp_path / "other", targets="8.0 9.0", parallel_workers=2):
        library.builder().build()
    assert len(list(tmp_path.glob("other/*/headers/nvrtc/*"))) == 2 and not (cache / "headers").exists()


def test_an_error_in_the_headers_is_reported_from_the_sources(library):
    library.write("site/lib/include/lib/value.h", "oops")
    with pytest.raises(op_builder.CompileError, match="value.h"):
        library.builder().build()


def test_quick_headers_are_not_worth_it(steps):
    device_op("#include <cmath>\n#include <cuda_fp16.h>\n__global__ void k() {}", ["k"]).build()
    assert steps() == ["plain"]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (
            '\ufeff/* #include <a> */ #include <b>\r\n// \\\n#include <c>\n  #  include"d/e.h"\nint x;\n#include <f>',
            "b d/e.h",
        ),
        ("#include <a>\n#define X\n#include <b>", "a"),
        ("#if 0\n#include <a>\n#endif", ""),
        ("#ifndef NDEBUG\n#define NDEBUG\n#include <a>", ""),
        ('#include "only.h"\n#include "only.h"\n#include <b>\n#include MACRO\n#include <c>', "one b"),
        ('#include "guarded.h"\n#include <b>', "two"),
        ("#include <a>", "a second"),
    ],
)
def test_only_what_comes_before_all_else_leads(tmp_path, text, names):
    texts = {
        "op.cu": text,
        "second.cu": "#include <second>\n",
        "only.h": '#pragma once\n#include <one>\n#include "only.h"\n',
        "guarded.h": "#ifndef GUARDED_H_\n#define GUARDED_H_\n#include <two>\n#define X\n#endif\n",
    }
    for name, content in texts.items():
        (tmp_path / name).write_bytes(content.encode())
    assert leading.includes([f"{tmp_path}/op.cu", f"{tmp_path}/second.cu"], []) == names.split()


def test_each_way_to_test_a_macro_is_seen(tmp_path):
    text = "#if A/B // no\n# elif defined(C) /* a */ && D\n#ifndef E\n#undef F\n#define G(x) no\n#define H I\nint no;\n"
    (tmp_path / "a.h").write_text(text)
    assert set(precompiled._tested_in([f"{tmp_path}/a.h"])) - {
        "if",
        "elif",
        "ifndef",
        "undef",
        "define",
        "defined",
    } == set("ABCDEFGHI")


@pytest.mark.parametrize(
    ("condition", "defines"),
    [
        ("#define IS_HIGH (LEVEL >= 2)\n#if IS_HIGH", {"LEVEL": 2}),
        ("#define ABOVE(N) (LEVEL > N)\n#define IS_HIGH !!ABOVE(1)\n#if 0\n#elif IS_HIGH", {"LEVEL": 2}),
        ("#define IS_ASKED defined(LEVEL) && 1\n#if IS_ASKED", {"LEVEL": 0}),
        ("#if CHOICE > 0", {"CHOICE": "(OWN + 0)", "OWN": "LEVEL", "LEVEL": 1}),
    ],
)
@pytest.mark.parametrize("is_specialised", [False, True])
def test_a_macro_that_a_condition_reaches_through_others_comes_first(library, condition, defines, is_specialised):
    library.is_specialised = is_specialised
    choice = f"{condition}\n#define VALUE 7\n#else\n#define VALUE 0\n#endif\n"
    library.write(
        "site/lib/include/lib/value.h", f"{choice}namespace lib {{ inline int value() {{ return VALUE; }} }}\n"
    )
    assert machine_code(library.builder(**defines)) == expected(7, 0, 1)
