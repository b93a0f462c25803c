"""Builds and runs the kernel op in an empty cache, then again in a new process, and shows both times."""

import subprocess
import sys
import tempfile
import time


def first_call(label: str, cache_dir: str) -> None:
    import torch

    y = torch.ones(3)
    started = time.perf_counter()
    from kernel_op.axpy import AxpyCPU

    import op_builder

    with op_builder.options.override(cache_dir=cache_dir, launcher="none"):
        AxpyCPU().load().axpy(y, torch.arange(3.0), 2.0)
    print(f"{label}: {(time.perf_counter() - started) * 1000:5.0f} ms to the first call, which gave {y.tolist()}")


if __name__ == "__main__":
    if sys.argv[1:]:
        first_call(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as folder:
            for start in ("cold", "warm"):
                subprocess.run([sys.executable, __file__, start, folder], check=True)
