import copy

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from op_builder.ops import FusedAdam, moments

SHAPES = [(1,), (0,), (33,), (5, 1031), (3, 4096)]


def parameters(device, dtype=torch.float32, shapes=SHAPES):
    return [torch.nn.Parameter(torch.randn(shape).to(device, dtype)) for shape in shapes]


def copies(params, dtype=None):
    return [torch.nn.Parameter(each.detach().to(dtype or each.dtype).clone()) for each in params]


def step_all(*optimizers):
    """With the same random gradients for each."""
    for same in zip(*([p for group in each.param_groups for p in group["params"]] for each in optimizers), strict=True):
        grad = torch.randn_like(same[0]) * 0.01
        for param in same:
            param.grad = grad.to(param.dtype).clone()
    for optimizer in optimizers:
        optimizer.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("adamw_mode", [True, False])
def test_100_steps_match_a_float64_reference(device, dtype, adamw_mode):
    """The reference's parameters are rounded after each step, as storing them in `dtype` rounds ours."""
    ours = parameters(device, dtype)
    exact = copies(ours, torch.float64)
    settings = {"lr": 1e-2, "weight_decay": 0.1}
    optimizers = (
        FusedAdam(ours, adamw_mode=adamw_mode, **settings),
        (torch.optim.AdamW if adamw_mode else torch.optim.Adam)(exact, **settings),
    )
    for _ in range(100):
        step_all(*optimizers)
        for param in exact:
            param.data.copy_(param.to(dtype))
    found, expected = (torch.cat([each.detach().double().flatten() for each in side]) for side in (ours, exact))
    # A value that lies on a tie may round the other way, and then stays an ulp or two apart.
    ulp = max(torch.finfo(dtype).eps, 1e-6)
    torch.testing.assert_close(found, expected, rtol=4 * ulp, atol=4 * ulp)
    assert (found - expected).abs().mean() < (2e-7 if dtype == torch.float32 else ulp / 500)


def test_groups_schedulers_mixed_dtypes_many_tensors_and_missing_gradients(device):
    ours = parameters(device, shapes=[(7,)] * 300) + parameters(device, torch.bfloat16, [(9,)])
    theirs = copies(ours)
    optimizers = [
        kind([{"params": p[:2], "lr": 0.1, "betas": (0.5, 0.6)}, {"params": p[2:]}])
        for kind, p in ((FusedAdam, ours), (torch.optim.AdamW, theirs))
    ]
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(each, [0.1, 0.01], total_steps=9) for each in optimizers]
    for side, optimizer in zip((ours, theirs), optimizers, strict=True):
        side[3].grad = torch.ones_like(side[3])
        optimizer.step()
    for _ in range(4):
        step_all(*optimizers)
        for scheduler in schedulers:
            scheduler.step()
    torch.testing.assert_close(ours[:-1], theirs[:-1])
    torch.testing.assert_close(ours[-1], theirs[-1], rtol=0.03, atol=0.01)


@pytest.mark.parametrize("kinds", [(FusedAdam, torch.optim.AdamW), (torch.optim.AdamW, FusedAdam)])
def test_the_state_dict_moves_both_ways(device, kinds):
    before = parameters(device)
    first = kinds[0](before, lr=0.05, weight_decay=0.2)
    for _ in range(3):
        step_all(first)
    second = kinds[1](after := copies(before))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for _ in range(3):
        step_all(first, second)
    torch.testing.assert_close(before, after)


def test_the_state_is_two_float32_moments_that_survive_a_checkpoint(device):
    first = FusedAdam(before := parameters(device, torch.float16, [(50,)]))
    step_all(first)
    second = FusedAdam(after := copies(before))
    second.load_state_dict(first.state_dict())
    assert set(second.state[after[0]]) == {"step", "exp_avg", "exp_avg_sq"}
    torch.testing.assert_close(second.state[after[0]], first.state[before[0]], rtol=0, atol=0)
    assert second.state[after[0]]["exp_avg_sq"].dtype == torch.float32


def moment_lists(optimizer):
    """How many tensors a step hands the op for each moment."""
    seen = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "adam_step" in op.name():
                seen.extend(map(len, args[2:4]))
            return op(*args, **kwargs or {})

    with Spy():
        optimizer.step()
    return seen


def test_small_moments_cross_as_blocks_also_after_a_checkpoint(device, monkeypatch):
    monkeypatch.setattr(moments, "_BLOCK", 64)
    ours = parameters(device, shapes=[(0,), (3,), (17,), (), (2, 50), (0,), (5,), (0,)])
    theirs = copies(ours)
    optimizers = FusedAdam(ours), torch.optim.AdamW(theirs)
    for _ in range(2):
        step_all(*optimizers)
        assert moment_lists(optimizers[0]) == [3, 3]
        optimizers[1].step()
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(optimizers[0].state[ours[6]]["exp_avg"], optimizers[1].state[theirs[6]]["exp_avg"])
        optimizers[0].load_state_dict(optimizers[0].state_dict())


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state.update(exp_avg=state["exp_avg"] + 1),
        lambda state: setattr(state["exp_avg_sq"], "data", state["exp_avg_sq"] + 1),
        lambda state: state["exp_avg"].fill_(1),
        dict.clear,
    ],
)
def test_a_users_change_to_the_state_takes_effect(device, change):
    ours = parameters(device)
    theirs = copies(ours)
    optimizers = FusedAdam(ours), torch.optim.AdamW(theirs)
    step_all(*optimizers)
    for optimizer, side in zip(optimizers, (ours, theirs), strict=True):
        change(optimizer.state[side[2]])
    step_all(*optimizers)
    torch.testing.assert_close(ours, theirs)


def test_moments_that_are_moved_away_are_freed_and_a_pickle_goes_on(device):
    optimizer = FusedAdam(ours := parameters(device))
    step_all(optimizer)
    twin = copy.deepcopy(optimizer)
    block = StorageWeakRef(optimizer.state[ours[0]]["exp_avg"].untyped_storage())
    for state in optimizer.state.values():
        assert not block.expired()
        state["exp_avg"].data = state["exp_avg"].clone()
    assert block.expired()
    step_all(optimizer, twin)
    torch.testing.assert_close(ours, twin.param_groups[0]["params"], rtol=0, atol=0)


@pytest.mark.parametrize("size", [1, 1000])
def test_a_parameter_resized_without_its_moments_is_refused(device, size):
    optimizer = FusedAdam(ours := parameters(device, shapes=[(100,), (100,)]))
    step_all(optimizer)
    ours[0].data = torch.ones(size, device=device)
    with pytest.raises(RuntimeError, match=r"(from its|than their) moments"):
        step_all(optimizer)
    assert ours[0].eq(1).all()


def test_other_layouts_and_unaligned_views_give_the_right_result(device):
    ours = [
        torch.randn(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last),
        torch.randn(4, 6, device=device).t(),
    ]
    ours = [torch.nn.Parameter(each) for each in (*ours, torch.randn(5001, device=device)[1:])]
    theirs = copies(ours)
    for mine, other in zip(ours, theirs, strict=True):
        mine.grad = other.grad = torch.randn(mine.shape, device=device)
    FusedAdam(ours).step()
    torch.optim.AdamW(theirs, foreach=False).step()
    torch.testing.assert_close(ours, theirs)


def test_a_model_may_change_its_memory_format_while_it_trains(device):
    model = torch.nn.Conv2d(3, 4, 2, device=device)
    twin = copy.deepcopy(model)
    optimizers = FusedAdam(model.parameters()), torch.optim.AdamW(twin.parameters())
    for memory_format in (torch.contiguous_format, torch.channels_last, torch.contiguous_format):
        model.to(memory_format=memory_format)
        step_all(*optimizers)
        torch.testing.assert_close(model.weight, twin.weight)


@pytest.mark.parametrize(
    ("make", "grad", "message"),
    [
        (lambda x: x, lambda p: torch.ones_like(p).to_sparse(), "sparse gradients"),
        (lambda x: x[::2], torch.ones_like, "gaps or overlaps"),
        (lambda x: x.double(), torch.ones_like, "no kernel for float64"),
    ],
)
def test_what_it_cannot_update_is_named_and_nothing_changes(device, make, grad, message):
    good, bad = (torch.nn.Parameter(each(torch.ones(8, device=device))) for each in (torch.clone, make))
    good.grad, bad.grad = torch.ones_like(good), grad(bad)
    optimizer = FusedAdam([good, bad])
    with pytest.raises(RuntimeError, match=message):
        optimizer.step()
    assert good.tolist() == [1] * 8 and optimizer.state[good].get("step", 0) == 0


def test_a_step_allocates_nothing_and_runs_its_closure(device):
    (param,) = parameters(device, shapes=[(100_000,)])
    optimizer = FusedAdam([param])
    assert optimizer.step(lambda: param.sum().backward() or 3) == 3
    with torch.profiler.profile(profile_memory=True, activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert any("adam_step" in event.name for event in profile.events())
    assert not any(event.cpu_memory_usage or event.device_memory_usage for event in profile.events())


def test_bad_settings_are_named():
    params = [torch.nn.Parameter(torch.ones(1))]
    for settings in ({"lr": -1}, {"betas": (0.9, 1.0)}, {"eps": float("nan")}):
        with pytest.raises(ValueError, match=next(iter(settings))):
            FusedAdam(params, **settings)
    with pytest.raises(ValueError, match="does not support amsgrad"):
        FusedAdam(params).load_state_dict(torch.optim.AdamW(params, amsgrad=True).state_dict())
