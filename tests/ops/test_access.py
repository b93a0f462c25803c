"""No kernel reads or writes outside its tensors."""

import shutil

import pytest

from tests.support import require, run_python


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_the_bundled_kernels_are_clean_under_compute_sanitizer(device):
    code = """
    import torch
    from op_builder import ops
    for dtype in (torch.float32, torch.bfloat16):
        for rows, vocab in ((3, 1), (3, 1032), (2, 50257), (520, 131080)):
            mask = torch.randint(-2**31, 2**31, (rows, -(-vocab // 32)), dtype=torch.int32, device="cuda")
            for indices in (None, torch.tensor([0, rows, -1])):
                ops.apply_token_bitmask_inplace(torch.zeros(rows, vocab, dtype=dtype, device="cuda"), mask, indices=indices)
        for shape in ((3, 1), (5, 1000), (3, 9001), (300, 20_008)):
            x, weight = (torch.ones(size, dtype=dtype, device="cuda", requires_grad=True) for size in (shape, shape[1]))
            ops.rms_norm(x, weight).sum().backward()
            ops.FusedAdam([x, weight]).step()
            ops.FusedAdam([x, weight], amsgrad=True, capturable=True).step()
    torch.cuda.synchronize()
    """
    sanitizer = require(shutil.which("compute-sanitizer"), "compute-sanitizer")
    # torch's own kernels are left out, which saves time.
    done = run_python(
        code,
        sanitizer,
        "--error-exitcode=1",
        "--kernel-name-exclude",
        "kns=2at6native",
        PYTORCH_NO_CUDA_MEMORY_CACHING=1,
    )
    assert "ERROR SUMMARY: 0 errors" in done.stdout
