"""Many processes, many entries and many files."""

from __future__ import annotations

import json
import os
import shutil
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import harness, loaders, s3
from benchmarks.harness import Result, command, environment, in_new_process, medians, scratch, seconds
from benchmarks.loading import load_seconds


def load_with_others(folder: str, count: str) -> float:
    """Waits until all have imported torch, then loads. Returns the time of day."""
    Path(folder, str(os.getpid())).touch()
    deadline = time.monotonic() + harness.TIMEOUT_SECONDS
    while len(os.listdir(folder)) < int(count):
        if time.monotonic() > deadline:
            raise TimeoutError("the other processes did not start")
        time.sleep(0.01)
    loaders.kernel("cpu")
    done = time.time()
    time.sleep(2)  # a process that ends keeps a core busy, which the others still need
    return done


def load_as_rank() -> None:
    import torch.distributed as dist

    import op_builder

    harness.end_with_parent()
    dist.init_process_group("gloo")
    op_builder.options.cache_dir = f"{os.environ['TORCH_EXTENSIONS_DIR']}/{dist.get_rank()}"
    op_builder.distributed.load(loaders.kernel_builder("cpu"))
    dist.destroy_process_group()


def load_from_remote() -> float:
    import s3fs  # noqa: F401

    return seconds(lambda: loaders.kernel("cpu"))


def load_many(folder: str) -> float:
    started = time.perf_counter()
    import op_builder

    op_builder.load("many", sorted(Path(folder).glob("*.cpp")), schemas=["f(Tensor x) -> ()"])
    return time.perf_counter() - started


def _stampede(top: Path) -> Iterator[Result]:
    (top / "ready").mkdir()
    started = [harness.start(command(load_with_others, top / "ready", 16), environment(top / "one")) for _ in range(16)]
    outputs = [(done.stdout, done.stderr) for done in map(harness.finish, started)]
    published = next((top / "one").glob("*/*/ops/axpy/*/*/manifest.json")).stat().st_mtime
    yield Result(
        "16 processes, one empty cache", sum("r: building" in err for _, err in outputs), 1, "builds", "the limit", 1
    )
    last = max(json.loads(out) for out, _ in outputs) - published
    yield Result("the last of them has loaded, after the build", last, 0.5, "s", "the limit", 1)

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--no-python"]
    env = environment(top / "ranks", GLOO_SOCKET_IFNAME="lo")
    done = harness.run([*torchrun, "--nproc-per-node=8", *command(load_as_rank)], env)
    yield Result("8 ranks with separate caches", done.stderr.count("r: building"), 1, "builds", "the limit", 1)


def _remote(top: Path) -> Iterator[Result]:
    (top / "s3").mkdir()
    with s3.server(top / "s3") as variables:
        env = environment(top / "near", OP_BUILDER_REMOTE_CACHE=f"s3://{s3.BUCKET}/cache", **variables)
        in_new_process(load_from_remote, env={**env, "OP_BUILDER_REMOTE_PUSH": "1"})

        def hit() -> float:
            shutil.rmtree(top / "near")
            return in_new_process(load_from_remote, env={**env, "OP_BUILDER_JIT": "0"})

        yield Result("a hit in S3 on loopback", medians(5, hit=hit)["hit"], 1, "s", "the limit", 1)


def _large_cache(top: Path) -> Iterator[Result]:
    for count in (10, 10_000):
        load_seconds(top / str(count), "kernel", "cpu")
        key = next((top / str(count)).glob("*/*/ops/axpy/*"))
        for index in range(count - 1):  # as if the op had been edited that often
            shutil.copytree(key, key.with_name(f"{index:024x}"), copy_function=os.link)
    took = medians(
        9,
        few=partial(load_seconds, top / "10", "kernel", "cpu"),
        many=partial(load_seconds, top / "10000", "kernel", "cpu"),
    )
    yield Result("warm, 10,000 entries", 1000 * took["many"], 1000 * took["few"], "ms", "10 entries", 1 / 1.2)


def _large_op(top: Path) -> Iterator[Result]:
    measures = {}
    for count in (100, 1000):
        (folder := top / f"op{count}").mkdir()
        for index in range(count // 2):
            (folder / f"{index}.h").write_text(f"constexpr int value = {index};\n")
            (folder / f"{index}.cpp").write_text(f'#include "{index}.h"\nint f{index}() {{ return value; }}\n')
        (folder / "f.cpp").write_text("#include <op_builder/tensor.h>\nvoid f(op_builder::TensorView) {}\n")
        measures[f"files{count}"] = partial(in_new_process, load_many, folder, env=environment(top / "large"))
    medians(1, **measures)
    took = medians(5, **measures)
    yield Result(
        "warm, an op of 1,000 files", 1000 * took["files1000"], 1000 * took["files100"], "ms", "100 files", 0.1
    )


def run(device: str, quick: bool) -> Iterator[Result]:
    if device == "cpu":
        with scratch() as top:
            for part in (_stampede, _remote, _large_cache, _large_op):
                yield from part(top)
