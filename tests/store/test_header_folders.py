"""A shipped binary whose build had a header folder that the machine which runs it lacks."""

import shutil

import pytest

import op_builder
from op_builder.builders import shipping
from op_builder.store import bundle

HOOKS = {
    "first": lambda big: {"include_paths": [big, "include"], "extra_ldflags": ["-Llibs"]},
    "last": lambda big: {"include_paths": ["include", big]},
    "in the flags": lambda big: {"include_paths": [], "cxx_args": [big and f"-isystem{big}", "-Iinclude"]},
}


def ship(builder, tmp_path):
    bundle.write(path := str(tmp_path / "ops.tar.xz"), shipping.build([builder])[0].entries, {}, {})
    shutil.rmtree(op_builder.store.cache.path("ops"))
    bundle.install(path)
    op_builder.options.jit = False


@pytest.mark.parametrize("where", HOOKS)
def test_it_serves_and_is_still_held_to_the_headers_that_are_there(kernel, tmp_path, where):
    kernel.edit(1, "#include <big.h>\n")
    big = kernel.write("../third party/big.h", "#define EXTRA 100").parent
    ship(kernel.builder(**HOOKS[where](str(big))), tmp_path)
    shutil.rmtree(big)
    assert [kernel.value(**HOOKS[where](listed)) for listed in (str(big), None)] == [111, 111]
    header = kernel.write("include/big.h", "#define EXTRA 200")
    with pytest.raises(op_builder.Unavailable, match="include/big.h (changed|is new)"):
        kernel.value(**HOOKS[where](None))
    header.unlink()
    kernel.edit_header(20)
    with pytest.raises(op_builder.Unavailable, match="include/value.h changed"):
        kernel.value(**HOOKS[where](None))


def test_any_other_difference_still_counts(kernel, tmp_path):
    ship(kernel.builder(include_paths=["big", "include"]), tmp_path)
    with pytest.raises(op_builder.Unavailable, match="built with defines none; now EXTRA=1"):
        kernel.value(defines=["EXTRA=1"])
