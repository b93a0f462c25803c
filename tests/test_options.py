import threading
from pathlib import Path

import pytest

from op_builder import OpBuilderError, options

pytestmark = pytest.mark.core


def test_a_scope_beats_assignment_beats_the_variable_beats_the_default(monkeypatch):
    assert options.bench_repeat == 50
    monkeypatch.setenv("OP_BUILDER_BENCH_REPEAT", " 7\r\n")
    assert options.bench_repeat == 7
    options.bench_repeat = 8
    with options.override(bench_repeat=9):
        assert options.bench_repeat == 9
    assert options.bench_repeat == 8
    del options.bench_repeat
    assert options.bench_repeat == 7


def test_a_scope_stays_in_its_thread():
    seen = []
    with options.override(debug=True):
        thread = threading.Thread(target=lambda: seen.append(options.debug))
        thread.start()
        thread.join()
    assert seen == [False]


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("jit", "False", False),
        ("jit", "OFF", False),
        ("jit", "", True),
        ("cache_limit", "2 GB", 2 * 10**9),
        ("cache_limit", "1.5gib", 3 * 2**29),
        ("cache_limit", "500M", 5 * 10**8),
        ("build_timeout", "10m", 600),
        ("build_timeout", "0", 0),
        ("accelerator", "HIP", "rocm"),
    ],
)
def test_values_as_people_type_them(monkeypatch, name, typed, value):
    monkeypatch.setenv(f"OP_BUILDER_{name.upper()}", typed)
    assert getattr(options, name) == value


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        ("jit", "maybe"),
        ("cache_limit", "1,5GB"),
        ("parallel_workers", "0"),
        ("build_timeout", "-1"),
        ("name_suffix", "-x"),
    ],
)
def test_a_bad_value_is_named_with_its_variable(monkeypatch, name, typed):
    monkeypatch.setenv(variable := f"OP_BUILDER_{name.upper()}", typed)
    with pytest.raises(OpBuilderError, match=f"{variable} is '{typed}'; expected"):
        getattr(options, name)


def test_a_misspelt_option_is_refused():
    with pytest.raises(OpBuilderError, match=r"no option 'verbos'.*verbose"):
        options.verbos = True


def test_the_caches_place(monkeypatch):
    monkeypatch.delenv("OP_BUILDER_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", "/home/me")
    assert options.cache_dir == Path("/home/me/.cache/op_builder")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    assert options.cache_dir == Path("/xdg/op_builder")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", "~/ext")
    assert options.cache_dir == Path("/home/me/ext/op_builder")
