import pytest
import torch

from op_builder import options
from op_builder.binding import schema
from op_builder.builders import specify
from op_builder.live.variants import Variants
from op_builder.ops import bundled, normalization, rms_norm

TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def reference(x, weight, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def assert_close(found, exact):
    tolerance = TOLERANCES[found.dtype]
    scale = exact.abs().max().item() if exact.numel() else 0
    torch.testing.assert_close(found.double(), exact, rtol=tolerance, atol=tolerance * max(scale, 1) / 4)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_forward_and_backward_match_float64(device, dtype):
    for shape in [(2,), (0, 8), (3, 0), (7, 33), (2, 3, 128), (1100, 72), (3, 20_008)]:
        x, weight = (torch.randn(size, device=device).to(dtype).requires_grad_() for size in (shape, shape[-1]))
        exact = [each.detach().double().requires_grad_() for each in (x, weight)]
        grad = torch.randn(shape, device=device).to(dtype)
        found, expected = rms_norm(x, weight, 0.01), reference(*exact, 0.01)
        assert found.dtype == dtype
        assert_close(found, expected)
        pairs = zip(
            torch.autograd.grad(found, (x, weight), grad),
            torch.autograd.grad(expected, exact, grad.double()),
            strict=True,
        )
        for mine, theirs in pairs:
            assert_close(mine, theirs)


def test_strided_and_unaligned_inputs_large_values_and_nan(device):
    weight = torch.randn(65, device=device)[1:]
    for x in (torch.randn(64, 5, device=device).t(), torch.randn(321, device=device)[1:].view(5, 64)):
        assert_close(rms_norm(x, weight), reference(x.double(), weight.double()))
    for dtype in (torch.float16, torch.bfloat16):
        x = torch.full((2, 64), 60_000, dtype=dtype, device=device)
        x[1, 3] = torch.nan
        found = rms_norm(x, torch.ones(64, device=device))
        assert found[0].tolist() == [1] * 64 and found[1].isnan().all()


def test_bad_arguments_are_named(device):
    with pytest.raises(RuntimeError, match=r"x has shape \[2, 3\] and weight \[4\]"):
        rms_norm(torch.ones(2, 3, device=device), torch.ones(4, device=device))
    with pytest.raises(RuntimeError, match="no kernel for float64"):
        rms_norm(torch.ones(3, device=device).double(), torch.ones(3, device=device))


def test_opcheck(device):
    x, weight = (torch.randn(size, device=device, requires_grad=True) for size in ((4, 16), 16))
    assert set(torch.library.opcheck(normalization._ops.rms_norm.default, (x, weight, 1e-6)).values()) == {"SUCCESS"}


def test_every_variant_is_right_and_it_tunes_only_when_asked(device, capsys):
    rows = 2 ** ["_baseline", "_avx2", "_avx512", "_cuda", "_sycl"].index(options.name_suffix)  # they share a cache
    x, weight = torch.randn(rows, 48, device=device), torch.randn(48, device=device)
    rms_norm(x, weight)
    assert "tuning" not in capsys.readouterr().err
    with options.override(autotune=True, bench_repeat=2):
        assert_close(rms_norm(x, weight), reference(x.double(), weight.double()))
    assert "tuning rms_norm" in capsys.readouterr().err
    name = {"_cuda": "cuda", "_sycl": "xpu"}.get(options.name_suffix, "cpu")
    builder = next(each for each in bundled.BUILDERS if ("rms_norm", name) == (each.NAME, each._BACKEND))
    spec, (signature,) = specify.spec(builder), schema.parse(builder.schemas())
    for macros in spec.tuning.choices.values():
        function = Variants(spec).open(spec._replace(choice=macros)).function(signature)
        for shape in ((37, 128), (5, 1001), (3, 40_000)):
            x, weight = (torch.randn(size, device=device).bfloat16() for size in (shape, shape[-1]))
            function.into(x, weight, 1e-6, out := torch.full_like(x, torch.nan))
            assert_close(out, reference(x.double(), weight.double()))


@pytest.mark.gpu
def test_the_shipped_heuristic_serves_on_an_h100():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an H100")
    rms_norm(*(torch.ones(size, device="cuda").bfloat16() for size in ((30_000, 128), 128)))
    assert "served by learned heuristic" in normalization.RmsNormGPU().explain()
