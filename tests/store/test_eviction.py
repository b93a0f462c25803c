import json
import os
import stat
import time

import pytest

from op_builder import OpBuilderWarning, Unavailable, files, options
from op_builder.cli import main
from op_builder.store import cache as layout
from op_builder.store import eviction


def test_builds_evict_the_least_recently_used(kernel):
    first, second = (kernel.builder(defines={"EXTRA": extra}) for extra in (1, 2))
    paths = [first.build(), second.build()]
    for item in eviction.items():
        os.utime(item.path, (0, 1000))
    first.build()  # a hit counts as a use
    options.cache_limit = limit = int(3.6 * paths[0].stat().st_size)
    third = kernel.builder(defines={"EXTRA": 3}).build()
    assert third.exists() and not paths[1].exists()
    assert sum(item.size for item in eviction.items()) <= limit


def test_prune_goes_by_last_use(kernel):
    builders = [kernel.builder(defines={"EXTRA": extra}) for extra in (1, 2)]
    paths = [builder.build() for builder in builders]
    for item in eviction.items():
        os.utime(item.path, (0, 1000))
    builders[0].build()
    assert main(["cache", "prune", "--limit", str(int(1.5 * paths[0].stat().st_size))]) == 0
    assert [path.exists() for path in paths] == [True, False]


def test_an_op_larger_than_the_limit_still_loads(kernel):
    options.cache_limit = 1
    assert kernel.value() == 11


def test_clear_deletes_only_what_op_builder_wrote(kernel, tmp_path):
    home = tmp_path / "home"
    options.cache_dir = home
    kernel.builder().build()
    root, precious = home / files.ROOT_NAME, tmp_path / "precious" / ("a" * 24) / ("b" * 24) / "file"
    mine = [
        home / "tmp/x",
        home / "ops" / "a" / ("c" * 24) / ("d" * 24) / "x",
        root / "tmp/mine",
        root / "ops/a/b/mine",
        precious,
    ]
    mine.append(root / "tuning/op/winners.json")
    for path in mine:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
        os.utime(path, (0, 0))
    (root / "ops" / "linked").symlink_to(tmp_path / "precious")
    assert main(["cache", "clear"]) == 0
    assert all(path.exists() for path in mine) and not list(root.rglob("*.so")) and not list(root.rglob("*.o"))
    main(["cache", "clear", "--tuning"])
    assert not mine[-1].exists()


def test_leftovers_go_once_their_builder_is_dead_or_silent(cache):
    here, there, now = layout.process_space(), "f" * 24, time.time()
    owners = {f"{here}-{os.getpid()}": 0, f"{here}-99999999": now, f"{there}-1": now, f"{there}-2": now - 7200}
    for owner, touched in owners.items():
        (folder := cache / "tmp" / f"{owner}-{'0' * 12}").mkdir(parents=True)
        os.utime(folder, (touched, touched))
    eviction.sweep()
    assert {path.name[:-13] for path in (cache / "tmp").iterdir()} == {f"{here}-{os.getpid()}", f"{there}-1"}


def test_list_and_verify(kernel, capsys):
    library = kernel.builder().build()
    main(["cache", "list", "--json"])
    assert [(each["name"], each["for"]) for each in json.loads(capsys.readouterr().out)["entries"]] == [
        (kernel.name, "cpu baseline")
    ]
    assert main(["cache", "list"]) == main(["cache", "verify"]) == 0
    assert kernel.name in capsys.readouterr().out
    library.write_bytes(b"garbled")
    assert main(["cache", "verify"]) == 1
    assert str(library.parent) in capsys.readouterr().out
    assert main(["cache", "verify", "--remove"]) == 0 and not library.exists()


@pytest.fixture
def default_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("OP_BUILDER_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    return tmp_path / "xdg" / "op_builder" / files.ROOT_NAME


def test_the_default_cache_is_private_and_refused_once_others_can_write(kernel, default_cache):
    kernel.builder().build()
    assert stat.S_IMODE(default_cache.stat().st_mode) == 0o700
    default_cache.chmod(0o777)
    with pytest.raises(Unavailable, match=r"can be written by other users.*OP_BUILDER_TRUST_CACHE"):
        kernel.value()
    with options.override(trust_cache=True):
        assert kernel.value() == 11


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_a_chosen_cache_of_another_user_warns(kernel, cache):
    os.chown(cache, 4242, 4242)
    with pytest.warns(OpBuilderWarning, match="belongs to user 4242"):
        assert kernel.value() == 11
