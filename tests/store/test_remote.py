import shutil
import socket
import warnings

import pytest

from benchmarks import s3
from op_builder import OpBuilderWarning, options
from tests.support import require, run_python


@pytest.fixture
def remote(tmp_path):
    options.remote_cache = str(tmp_path / "remote")
    return tmp_path / "remote"


def push(project, tmp_path):
    with options.override(remote_push=True, cache_dir=tmp_path / "pusher"):
        project.builder().build()


def test_it_is_read_only_unless_pushing_is_on(kernel, remote):
    kernel.builder().build()
    assert not remote.exists()


def test_a_hit_is_checked_against_headers_and_needs_no_compiler(project, remote, tmp_path, compiler, monkeypatch):
    push(project, tmp_path)
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "/no/compiler")
        assert project.value() == 11
    project.edit_header(20)
    assert project.value() == 21 and compiler.compiles == 2


@pytest.mark.parametrize("suffix", ["bin", "json"])
def test_a_damaged_entry_costs_one_warning_and_a_build(kernel, remote, tmp_path, compiler, suffix):
    push(kernel, tmp_path)
    victim = next(remote.rglob(f"*.{suffix}"))
    victim.write_bytes(victim.read_bytes().replace(b"value", b"VALUE"))
    with pytest.warns(OpBuilderWarning, match="is damaged") as caught:
        assert kernel.value() == 11
    assert len(caught) == 1 and compiler.compiles == 2


def test_an_unknown_protocol_costs_one_warning(kernel):
    options.remote_cache = "nosuch://user:secret@bucket"
    with pytest.warns(OpBuilderWarning, match="remote cache nosuch://bucket failed") as caught:
        assert kernel.value() == 11
    assert "secret" not in str(caught[0].message)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert kernel.value(defines={"EXTRA": 1}) == 12


@pytest.mark.parametrize("state", ["silent", "dead"])
def test_a_silent_or_dead_server_costs_one_warning_and_a_bounded_wait(kernel, state):
    with socket.create_server(("127.0.0.1", 0)) as server:
        endpoint = f"http://127.0.0.1:{server.getsockname()[1]}"
        if state == "dead":
            server.close()
        done = run_python(
            kernel.script("print(project.value(), project.value(defines={'EXTRA': 1}))"),
            OP_BUILDER_REMOTE_CACHE="s3://ops",
            OP_BUILDER_REMOTE_TIMEOUT=1,
            OP_BUILDER_REMOTE_PUSH=1,
            AWS_ENDPOINT_URL=endpoint,
            AWS_ACCESS_KEY_ID="test",
            AWS_SECRET_ACCESS_KEY="test",
            AWS_EC2_METADATA_DISABLED="true",
        )
    assert done.stdout == "11 12" and done.stderr.count("OpBuilderWarning: reading the remote cache") == 1


@pytest.mark.toolchains
def test_a_real_s3_server(kernel, tmp_path):
    require(shutil.which("weed"), "seaweedfs")
    (tmp_path / "s3").mkdir()
    with s3.server(tmp_path / "s3") as variables:
        variables["OP_BUILDER_REMOTE_CACHE"] = f"s3://{s3.BUCKET}/team"
        pushed = run_python(kernel.script(), OP_BUILDER_REMOTE_PUSH=1, **variables)
        assert "Warning" not in pushed.stderr
        fetched = run_python(kernel.script(), OP_BUILDER_CACHE_DIR=tmp_path / "other", OP_BUILDER_JIT=0, **variables)
    assert (fetched.stdout, fetched.stderr) == ("11", "")
