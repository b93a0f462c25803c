"""Real torchrun and gloo. Each rank has a cache of its own."""

import json
import subprocess
import sys

import pytest

import op_builder
from tests.support import REPO

SETUP = """
import datetime, json, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
op_builder.options.cache_dir = project.root / f"cache{rank}"
if rank != 1:
    os.environ["CXX"] = "/no/compiler"
def report(value):
    (project.root / f"rank{rank}").write_text(json.dumps(value))
"""


def launch(project, code, ranks=3, first=""):
    text = first + project.script(SETUP + code + "\ndist.barrier()\ndist.destroy_process_group()")
    script = project.write("job.py", text)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = ["env", f"PYTHONPATH={REPO}", "GLOO_SOCKET_IFNAME=lo", *torchrun, f"--nproc-per-node={ranks}", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return [json.loads((project.root / f"rank{rank}").read_text()) for rank in range(ranks)]


def test_the_rank_with_a_compiler_builds_for_all_although_it_outlasts_the_timeout(project, compiler):
    compiler.behave(before="sleep 5")
    code = """
dist.barrier()
group = dist.new_group(timeout=datetime.timedelta(seconds=3))
first = project.call(op_builder.distributed.load(project.builder(), group))
report([first, project.value(), project.call(op_builder.distributed.load(project.builder()))])
"""
    without_numpy = "import sys\nsys.modules['numpy'] = None\n"
    assert launch(project, code, first=without_numpy) == [[11, 11, 11]] * 3
    assert compiler.compiles == 1


def test_one_build_for_each_kind_of_machine_subgroups_and_no_hidden_collective(kernel, compiler):
    code = f"""
os.environ["CXX"] = {str(compiler.path)!r}
if rank == 2:
    from op_builder.accelerator import cpu
    cpu.features = lambda fewer=cpu.features() - {{"avx2", "asimd"}}: fewer
values = [project.call(op_builder.distributed.load(project.builder()))]
group = dist.new_group([0, 1])
if rank < 2:
    values.append(project.call(op_builder.distributed.load(project.builder(defines={{"EXTRA": 100}}), group)))
else:
    values.append(project.value(defines={{"EXTRA": 200}}))
report(values)
"""
    assert launch(kernel, code) == [[11, 111], [11, 111], [11, 211]]
    assert compiler.compiles == 4


def test_a_failure_reaches_every_rank(kernel, compiler):
    kernel.edit("oops")
    code = """
errors = []
pair = dist.new_group([1, 2])
missing = ["missing.cpp" if rank == 2 else "op.cpp"]
for sources, group in ((["op.cpp"], None), (missing, None), (missing, pair)):
    try:
        op_builder.distributed.load(project.builder(sources=sources), group)
    except op_builder.OpBuilderError as error:
        errors.append(f"{type(error).__name__}: {error}")
report(errors)
"""
    for rank, (compiling, missing, in_pair) in enumerate(launch(kernel, code)):
        assert ("rank 2: " if rank else "rank 0 is not in the group") in in_pair
        assert compiling.startswith("CompileError: rank 1: ") and "oops" in compiling and "build.log" in compiling
        assert "rank 2: " in missing and "missing.cpp" in missing
    assert compiler.compiles == 1


def test_without_a_process_group_it_is_a_plain_load(kernel):
    assert kernel.call(op_builder.distributed.load(kernel.builder())) == 11


@pytest.mark.slow
def test_fused_adam_trains_a_sharded_model_through_a_checkpoint(kernel):
    """Three ranks share two rows, so one shard is empty. The scale's gradient is a partial sum on each rank."""
    code = """
from torch.distributed import checkpoint, fsdp, tensor
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from op_builder.ops import FusedAdam, adam
op_builder.distributed.load(adam.AdamCPU())
mesh = tensor.init_device_mesh("cpu", (3,))
results = []
for kind in (FusedAdam, torch.optim.AdamW):
    torch.manual_seed(0)
    model = fsdp.fully_shard(torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 2)), mesh=mesh)
    scale = torch.nn.Parameter(tensor.ones(2, device_mesh=mesh))
    optimizer, second = kind(model.parameters(), lr=0.1), kind([scale], lr=0.1)
    torch.manual_seed(rank)
    for step in range(4):
        model.zero_grad()
        model(torch.randn(3, 5)).square().sum().backward()
        scale.grad = tensor.DTensor.from_local(torch.randn(2), mesh, [tensor.Partial()])
        optimizer.step(), second.step()
        if step == 1:
            folder = project.root / kind.__name__
            checkpoint.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder)
            model.zero_grad()
            optimizer = kind(model.parameters())
            checkpoint.load(state := get_optimizer_state_dict(model, optimizer), checkpoint_id=folder)
            set_optimizer_state_dict(model, optimizer, state)
    results.append(torch.cat([each.full_tensor().flatten() for each in (*model.parameters(), scale)]).tolist())
report(results)
"""
    for ours, theirs in launch(kernel, code):
        assert ours == pytest.approx(theirs, abs=1e-5)
