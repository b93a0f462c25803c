"""A real S3 server on loopback: seaweedfs, from scripts/install-toolchains.sh."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from benchmarks.harness import end_with_parent

BUCKET = "ops"
_SERVICES = ("master", "volume", "filer", "s3")


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def server(folder: Path) -> Iterator[dict[str, str]]:
    """Yields the variables that point s3fs at it."""
    import s3fs

    keys = {"accessKey": "test", "secretKey": "test"}
    identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"-{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}"]
    command += [
        f"-s3.config={folder / 's3.json'}",
        "-master.volumeSizeLimitMB=64",
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
    ]
    command += [f"{name}={port}" for name, port in ports.items()]
    endpoint = f"http://127.0.0.1:{ports['-s3.port']}"
    start = partial(subprocess.Popen, command, cwd=folder, preexec_fn=end_with_parent)
    with (folder / "log").open("w") as log, start(stdout=log, stderr=log) as process:
        try:
            client = s3fs.S3FileSystem(key="test", secret="test", endpoint_url=endpoint, skip_instance_cache=True)
            for _ in range(240):
                with suppress(OSError), socket.create_connection(("127.0.0.1", ports["-s3.port"]), 1):
                    break
                time.sleep(0.25)
            client.mkdir(BUCKET)
            # It answers before it can store. Once a write that needs a volume has returned, it is ready.
            for attempt in range(2):
                client.pipe_file(f"{BUCKET}/ready/{attempt}", os.urandom(100_000))
            yield {
                "AWS_ACCESS_KEY_ID": "test",
                "AWS_SECRET_ACCESS_KEY": "test",
                "AWS_EC2_METADATA_DISABLED": "true",
                "AWS_ENDPOINT_URL": endpoint,
            }
        finally:
            process.kill()
