"""The generated headers, held against the torch that they are cut from."""

import os
import re
import subprocess
import sysconfig

import pytest

import op_builder
from op_builder.accelerator import host, runtime
from op_builder.builders import specify
from op_builder.engines import context, torch_flags
from op_builder.engines.supervisor import Supervisor
from op_builder.light import blame, excerpts, fitness, flags, headers, lexer, names, operators
from tests.light.support import needs_light_headers
from tests.support import define

pytestmark = needs_light_headers
INCLUDE = runtime.torch_folder("include")
REAL = [INCLUDE, f"{INCLUDE}/torch/csrc/api/include", sysconfig.get_path("include")]


def compiled(text, folders, *more):
    command = [*host.cxx().command, *flags.of_torch().host, *(f"-isystem{each}" for each in folders), *more]
    done = subprocess.run([*command, "-xc++", "-"], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:3000]
    return done.stdout


def written(text, folder):
    for name, content in (generated := headers.generate(names.scan([text]), INCLUDE)).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return generated


@pytest.mark.toolchains
def test_every_operator_is_declared_with_all_of_torchs_overloads(tmp_path):
    """One that was left out would let a call reach another."""
    head = "#include <torch/extension.h>\n"
    real = compiled("#include <torch/types.h>", REAL, "-E", "-P")
    stems = {name.removesuffix("_ops.h") for name in os.listdir(f"{INCLUDE}/ATen/ops") if name.endswith("_ops.h")}
    defined = re.compile(r"^inline [^(\n]*?[ &]((?:Tensor::)?\w+)\((.*)\)(?: const)? \{$", re.MULTILINE)
    wanted = operators.among({name.removeprefix("Tensor::") for name, _ in defined.findall(real)}, INCLUDE)
    assert len(wanted) > len(stems)

    written(f"{head}{' '.join(wanted)}", tmp_path)
    compiled(head, [tmp_path], "-fsyntax-only")
    light = compiled(head, [tmp_path], "-E", "-P")

    def overloads(text):
        found = {(name, re.sub(r"\s", "", parameters)) for name, parameters in defined.findall(text)}
        return {each for each in found if each[0].removeprefix("Tensor::") in wanted and "Tensor" in "".join(each)}

    offered = {name for name, _ in overloads(light)}
    assert len(offered) > len(stems)
    assert sorted(each for each in overloads(real) - overloads(light) if each[0] in offered) == []


@pytest.mark.parametrize(
    "header", ["torch/extension.h", "torch/all.h", "torch/script.h", "torch/types.h", "ATen/ATen.h"]
)
@pytest.mark.toolchains
def test_a_stand_in_brings_what_silently_changes_a_program(header, tmp_path):
    """math.h and stdlib.h add overloads of sqrt and abs, and a macro decides an #if."""
    text = f"#include <{header}>\n"
    generated = written(text, tmp_path)
    real, light = (compiled(text, folders, "-E", "-dM") for folders in (REAL, [tmp_path]))
    real, light = (set(re.findall(r"^#define (\w+)", each, re.MULTILINE)) for each in (real, light))
    telling = {"_GLIBCXX_MATH_H", "_GLIBCXX_STDLIB_H", "TORCH_VERSION_MAJOR", "CHECK", "LOG", "M_PI", "FLT_MAX"}
    assert real & telling == light & telling

    only_real = [name for name in real - light if name.startswith(("TORCH_", "AT_", "C10_", "PY"))]
    asked = [names.Names(frozenset(), frozenset(), frozenset([name]), frozenset()) for name in only_real]
    unnoticed = [each.tested for each in asked if not fitness.tested_in_vain(each, generated)]
    assert len(only_real) > 50 and [name for (name,) in unnoticed if not re.search(r"_H_*$", name)] == []


@pytest.mark.parametrize(
    "base", [op_builder.CPUOpBuilder, pytest.param(op_builder.CUDAOpBuilder, marks=pytest.mark.gpu)]
)
def test_the_flags_are_those_that_torch_compiles_with(base, tmp_path):
    plan = specify.spec(define(base, "flags", generated_sources={"op.cpp": ""})).plan
    supervisor = Supervisor("asking", str(tmp_path), str(tmp_path / "log"))
    told, read = torch_flags.for_plan(plan, context.toolchain(plan), supervisor), flags.of_torch()
    assert set(read.host) == set(told.host)
    assert plan.backend == "cpu" or set(read.device) == set(told.device)


HEADER = """#pragma once
#include <vector>
#include <c10/Other.h>
// int first();
#define TWICE(x) \\
  ((x) + (x))
struct Box {
  Box(int a) : a_{a}, b_{"}"} {}
  template <class T>
  // between
  T get(T fallback = {}) const { return fallback; }
  int get() const;
  int a_;
};
"""


@pytest.mark.parametrize(
    ("pragma", "expected"),
    [
        ('take("h.h", "T get(")', "template <class T> T get(T fallback = {}) const { return fallback; }"),
        ('take("h.h", "Box( int", "#define TWICE(")', '#define TWICE(x) \\ ((x) + (x)) Box(int a) : a_{a}, b_{"}"} {}'),
        ('take("h.h", "struct Box") without("get(", "Box(int")', "struct Box { int a_; };"),
        ('copy("h.h") without("struct Box", "#define")', ""),
        ('copy_with_includes("h.h") without("struct Box", "#define")', "#include <vector>"),
        ('expect("h.h", "const; int a_; };")', ""),
        ('take("h.h", "int first(")', "#error \"light headers do not know this torch: h.h lacks 'int first('\""),
        ('copy("gone.h")', '#error "light headers do not know this torch: gone.h lacks the header"'),
    ],
)
def test_excerpts(pragma, expected, tmp_path):
    (tmp_path / "h.h").write_text(HEADER)
    assert " ".join(excerpts.expand(f"#pragma torch {pragma}\n", str(tmp_path)).split()) == expected


def test_names_are_found_in_code_as_people_save_it():
    text = '\ufeff#include <a/b.h>\r\nint n = 1\'000; x.\\\r\nrelu(); // exp\r\nauto s = R"(tanh ")"; c = \'"\'; at :: sum; /* log */\r\n'
    found = names.scan([text])
    assert {"a/b.h", ".relu", "at::sum"} <= found.used and not {"exp", "tanh", "log"} & found.used
    assert lexer.code('f("//", g) // h') == 'f("", g)  '


def test_only_a_name_that_no_lookup_can_reach_counts_as_undeclared():
    text = """# 1 "real.h"
#define MACRO local
c10::S::member f(); using c10::attr::brought;
extern "C" { enum { constant }; int global(int parameter); }
namespace c10 { namespace attr { int weight; } inline namespace v1 { void adl(); }
struct S { int member; friend void hidden(S) { int local = '}'; } }; }
# 1 "own.cpp"
int own;
"""
    real = blame.Preprocessed(text, lambda path: path == "own.cpp")
    every = {"MACRO", "brought", "constant", "global", "parameter", "weight", "adl", "member", "hidden", "local", "own"}
    assert real.reachable(every, {"c10"}) == {"MACRO", "brought", "constant", "global", "adl", "hidden"}
    assert real.reachable({"weight"}, {"attr"}) == {"weight"}
