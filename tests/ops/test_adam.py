import copy
import inspect
import io
import random
from functools import partial

import pytest
import torch

from op_builder.ops import FusedAdam, adam
from tests.ops.optimizers import copies, parameters, step_all


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("adamw_mode", [True, False])
def test_100_steps_match_a_float64_reference(device, dtype, adamw_mode):
    """The reference's parameters are rounded after each step, as storing them in `dtype` rounds ours.

    That is by way of float32. Whether torch's own conversion from float64 goes that way depends on its release.
    """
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
            param.data.copy_(param.float().to(dtype))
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


SETTINGS = {
    "lr": [0.0, 1e-3, 0.1, torch.tensor(0.03), torch.tensor([0.02], dtype=torch.float64)],
    "betas": [(0.9, 0.999), (0.0, 0.0), (0.3, 0.9), (torch.tensor(0.75), torch.tensor(0.875))],
    "eps": [1e-8, 1e-3],
    "weight_decay": [0, 0.01, 0.5],
    "maximize": [False, True],
}
LAYOUTS = [
    lambda x: x,
    lambda x: x.t().contiguous().t(),
    lambda x: x.repeat_interleave(2, 1)[:, ::2],
    lambda x: x.double(),
    lambda x: x.cpu(),
]


class Twins:
    """FusedAdam and AdamW, to which the same things happen."""

    def __init__(self, draw, device):
        self.draw, self.device = draw, device
        groups, self.amsgrad = self.new_groups(), draw.random() < 0.5
        self.both = [kind([group], amsgrad=self.amsgrad) for kind, group in zip(KINDS, groups, strict=True)]

    def new_groups(self):
        draw = self.draw
        layouts = [*LAYOUTS, lambda x: torch.complex(x, x.flip(0))] if draw.random() < 0.5 else LAYOUTS[:2]
        values = [torch.randn(draw.choice([(1, 1), (0, 3), (3, 7), (5, 1031)]), device=self.device) for _ in range(4)]
        pairs = [(draw.choice(layouts), each) for each in values]
        settings = {name: draw.choice(choices) for name, choices in SETTINGS.items() if draw.random() < 0.5}
        return [{"params": [torch.nn.Parameter(lay(x.clone())) for lay, x in pairs], **settings} for _ in KINDS]

    def pairs(self):
        return zip(*([p for group in each.param_groups for p in group["params"]] for each in self.both), strict=True)

    def step(self):
        for pair in self.pairs():
            grad = torch.randn_like(pair[0], memory_format=self.draw.choice(FORMATS)) * 10 ** self.draw.randint(-3, 1)
            is_missing = self.draw.random() < 0.15
            for param in pair:
                param.grad = None if is_missing else grad.clone()
        for each in self.both:
            each.step()

    def add_group(self):
        for each, group in zip(self.both, self.new_groups(), strict=True):
            each.add_param_group(group)

    def edit_group(self):
        number, name = self.draw.randrange(len(self.both[0].param_groups)), self.draw.choice(list(SETTINGS))
        value = self.draw.choice(SETTINGS[name])
        for each in self.both:
            each.param_groups[number][name] = value

    def move_steps(self):
        """Only ours, since torch's cannot be capturable on the CPU."""
        self.draw.choice(self.both[0].param_groups)["capturable"] ^= True

    def forget_a_state(self):
        for each, param in zip(self.both, self.draw.choice(list(self.pairs())), strict=True):
            each.state.pop(param, None)

    def reload(self):
        """New optimizers both load the checkpoint of one of the two."""
        torch.save(self.draw.choice(self.both).state_dict(), file := io.BytesIO())
        groups = [[{"params": group["params"]} for group in each.param_groups] for each in self.both]
        self.both = [kind(each, amsgrad=self.amsgrad) for kind, each in zip(KINDS, groups, strict=True)]
        for each in self.both:
            checkpoint = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
            for group in checkpoint["param_groups"] if each is self.both[1] else ():
                group["capturable"] = False
            each.load_state_dict(checkpoint)

    def check(self):
        for ours, theirs in self.pairs():
            states = [each.state.get(param, {}) for each, param in zip(self.both, (ours, theirs), strict=True)]
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
            torch.testing.assert_close(*states, rtol=1e-4, atol=1e-5, check_device=False)


# A checkpoint carries `foreach`, and torch's foreach path refuses betas that are tensors.
KINDS = partial(FusedAdam, foreach=False), partial(torch.optim.AdamW, foreach=False)
FORMATS = torch.preserve_format, torch.preserve_format, torch.contiguous_format


def test_random_steps_saves_loads_and_changes_to_groups_match_adamw(device):
    rarer = [Twins.add_group, Twins.edit_group, Twins.edit_group, Twins.move_steps, Twins.forget_a_state, Twins.reload]
    for seed in range(12):
        twins = Twins(draw := random.Random(seed), device)
        for _ in range(24):
            draw.choice([Twins.step, draw.choice(rarer)])(twins)
            twins.check()


@pytest.mark.parametrize("capturable", [False, True])
def test_lr_and_betas_are_read_from_tensors_on_the_device(device, capturable):
    theirs = copies(ours := parameters(device))
    lr, *betas = rates = torch.tensor([0.1, 0.75, 0.875], device=device)
    fused, plain = FusedAdam(ours, lr, tuple(betas), capturable=capturable), torch.optim.AdamW(theirs)
    for _ in range(3):
        now = rates.mul_(0.75).tolist()
        plain.param_groups[0].update(lr=now[0], betas=now[1:])
        step_all(fused, plain)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_empty_step_with_which_a_distributed_checkpoint_starts_changes_nothing(device, dtype):
    before = copies(params := parameters(device, dtype))
    for param in params:
        param.grad = torch.zeros_like(param)
    FusedAdam(params, lr=0.0, capturable=True).step()
    assert all(map(torch.equal, params, before))


def test_it_has_adamws_arguments_and_groups():
    ours, theirs = (inspect.signature(kind).parameters.values() for kind in (FusedAdam, torch.optim.AdamW))
    assert [(p.name, p.kind, p.default) for p in ours][:-1] == [(p.name, p.kind, p.default) for p in theirs]
    params = parameters("cpu")
    assert FusedAdam(params).state_dict() == torch.optim.AdamW(params).state_dict()


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize(("adamw_mode", "weight_decay"), [(True, 0), (True, 0.1), (False, 0), (False, 0.1)])
def test_values_that_are_not_finite_spread_as_in_torch(device, amsgrad, adamw_mode, weight_decay):
    values = torch.tensor([0, 1, -1e25, torch.inf, -torch.inf, torch.nan], device=device)
    start, grad = torch.cartesian_prod(values, values).repeat(30, 1).t().contiguous()
    sides = copies([start, start])
    settings = {"amsgrad": amsgrad, "weight_decay": weight_decay}
    ours = FusedAdam(sides[:1], adamw_mode=adamw_mode, **settings)
    theirs = (torch.optim.AdamW if adamw_mode else torch.optim.Adam)(sides[1:], **settings)
    for gradient in (grad, torch.ones_like(grad)):
        sides[0].grad = sides[1].grad = gradient
        ours.step(), theirs.step()
        torch.testing.assert_close(*sides, equal_nan=True)
        torch.testing.assert_close(ours.state[sides[0]], theirs.state[sides[1]], equal_nan=True)


def test_modes_that_are_set_later_take_effect_or_are_refused(device):
    ours, theirs = copies(parameters(device, shapes=[(40,)]) * 2)
    optimizers = FusedAdam([ours], 0.1, weight_decay=0.5), torch.optim.Adam([theirs], 0.1, weight_decay=0.5)
    group = optimizers[0].param_groups[0]
    group["adamw_mode"] = False
    step_all(*optimizers)
    group["amsgrad"] = optimizers[1].param_groups[0]["amsgrad"] = True
    optimizers[1].state[theirs]["max_exp_avg_sq"] = torch.zeros_like(theirs)
    for _ in range(3):
        step_all(*optimizers)
    for name, value in (("differentiable", True), ("bias_correction", False)):
        group[name] = value
        with pytest.raises(ValueError, match=f"does not support {name}={value}"):
            optimizers[0].step()
        group[name] = not value
    torch.testing.assert_close(ours, theirs)


def test_a_compiled_step_follows_a_schedule_and_a_scaler_skips_an_overflow(device):
    ours, theirs = copies(parameters(device, shapes=[(40,)]) * 2)
    optimizers = FusedAdam([ours]), torch.optim.AdamW([theirs])
    torch.compiler.reset()
    steps = torch.compile(lambda: optimizers[0].step(), backend="aot_eager"), optimizers[1].step
    for param, optimizer, step in zip((ours, theirs), optimizers, steps, strict=True):
        for lr in (0.1, 0.2, 0.3):
            optimizer.param_groups[0]["lr"], param.grad = lr, param.detach().sin()
            step()
        scaler = torch.amp.GradScaler(device)
        for factor in (torch.inf, 1):
            optimizer.zero_grad()
            scaler.scale(param.square().sum() * factor).backward()
            scaler.step(optimizer), scaler.update()
    torch.testing.assert_close(ours, theirs)
    assert optimizers[0].state[ours]["step"] == 4


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("amsgrad", [False, True])
def test_a_captured_step_counts_its_replays_and_follows_a_tensor_lr(device, amsgrad):
    ours = parameters(device, shapes=[(7,)] * 70 + [(5, 1031)]) + parameters(device, torch.float64, [(9,)])
    theirs, lr = copies(ours), torch.tensor(0.1, device=device)
    fused = FusedAdam(ours, lr, amsgrad=amsgrad, capturable=True)
    plain = torch.optim.AdamW(theirs, 0.1, amsgrad=amsgrad)
    step_all(fused, plain)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        fused.step()
    for _ in range(20):
        for mine, other in zip(ours, theirs, strict=True):
            other.grad.copy_(mine.grad.normal_())
        plain.param_groups[0]["lr"] = lr.mul_(0.9).item()
        graph.replay(), plain.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert fused.state[ours[0]]["step"] == 21


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_capture_that_would_replay_wrongly_is_refused(device):
    params = parameters(device)
    step_all(started := FusedAdam(params))
    step_all(switched := FusedAdam(params))
    switched.param_groups[0]["capturable"] = True
    cases = (started, "capturable=True"), (FusedAdam(params, capturable=True), "one step"), (switched, "one step")
    for optimizer, message in cases:
        with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match=message):
            params[0].grad.mul_(1)  # torch warns of an empty graph
            optimizer.step()


def test_parameters_on_the_cpu_cannot_be_captured(monkeypatch):
    monkeypatch.setattr(adam, "_is_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="keep it on the GPU"):
        step_all(FusedAdam(parameters("cpu"), capturable=True))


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


def test_steps_may_be_plain_numbers_or_moved_with_the_moments(device):
    optimizer = FusedAdam(ours := parameters(device))
    step_all(optimizer)
    twin = copy.deepcopy(optimizer)
    for convert in (int, lambda step: step.to(device), lambda step: step.double()):
        for state in optimizer.state.values():
            state["step"] = convert(state["step"])
        step_all(optimizer, twin)
    torch.testing.assert_close(ours, twin.param_groups[0]["params"], rtol=0, atol=0)


def test_a_group_may_span_devices_and_its_states_may_lie_in_any_order(device):
    places = [device, "meta" if device == "cpu" else "cpu", device, device]
    ours, theirs = ([torch.nn.Parameter(torch.ones(5, device=place)) for place in places] for _ in range(2))
    optimizers = FusedAdam(ours, lr=0.1), torch.optim.AdamW([p for p in theirs if not p.is_meta], lr=0.1)
    for step in range(4):
        for params, optimizer in zip((ours, theirs), optimizers, strict=True):
            for at, param in enumerate(params):
                param.grad = torch.full_like(param, (at + 1) * (1 - step)) if step or at else None
            optimizer.step()
    for one, other in zip(ours, theirs, strict=True):
        if not one.is_meta:
            torch.testing.assert_close(one, other)


@pytest.mark.parametrize("size", [1, 1000])
def test_a_parameter_resized_without_its_moments_is_refused(device, size):
    optimizer = FusedAdam(ours := parameters(device, shapes=[(100,), (100,)]))
    step_all(optimizer)
    ours[0].data = torch.ones(size, device=device)
    with pytest.raises(RuntimeError, match=rf"has shape \[{size}\], and its exp_avg \[100\]"):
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


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs Tensor.grad_dtype")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_gradient_of_another_dtype_is_not_rounded_to_the_parameters(device, dtype):
    for grad_dtype in {torch.float16, torch.bfloat16, torch.float32, torch.float64} - {dtype}:
        exact = copies(ours := parameters(device, dtype), torch.float64)
        optimizers = FusedAdam(ours, 0.1, eps=1e-12), torch.optim.AdamW(exact, 0.1, eps=1e-12)
        for scale in (1e-9, 1, 1e3 if grad_dtype == torch.float16 else 1e6):
            for mine, other in zip(ours, exact, strict=True):
                mine.grad_dtype = grad_dtype
                # Every other step, it is not aligned.
                grad = (torch.randn(mine.numel() + 1, device=device) * scale).to(grad_dtype)
                mine.grad = (grad[1:] if scale == 1 else grad[:-1]).view(mine.shape)
                other.grad, other.data = mine.grad.double(), mine.detach().double()
            for each in optimizers:
                each.step()
            for mine, other in zip(ours, exact, strict=True):
                torch.testing.assert_close(mine, other.to(dtype))
                squares = [
                    each.state[p]["exp_avg_sq"].float() for each, p in zip(optimizers, (mine, other), strict=True)
                ]
                torch.testing.assert_close(*squares, rtol=1e-5, atol=0)


def test_parameters_that_share_memory_are_updated_one_after_another(device):
    views = [
        lambda whole: whole,
        lambda whole: whole.t(),
        lambda whole: whole[:100],
        lambda whole: whole[99:200],
        lambda whole: whole[200:],
        lambda whole: whole[:, ::2],
        lambda whole: whole[3, 5:6],
        lambda whole: whole[:0],
        torch.clone,
    ]
    for seed in range(8):
        draw, start = random.Random(seed), torch.randn(300, 256, device=device)
        chosen, wholes = draw.choices(views, k=draw.randint(2, 7)), [start, start.clone()]
        sides = [[torch.nn.Parameter(view(whole)) for view in chosen] for whole in wholes]
        optimizers = [kind(side, 0.1, weight_decay=0.5) for kind, side in zip(KINDS, sides, strict=True)]
        for _ in range(4):
            step_all(*optimizers)
        torch.testing.assert_close(*sides, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_is_listed_twice_takes_two_steps(device):
    theirs = copies(ours := parameters(device, shapes=[(70_000,)]))
    optimizers = [kind(side * 2, 0.1) for kind, side in zip(KINDS, (ours, theirs), strict=True)]
    for _ in range(3):
        step_all(*optimizers)
    torch.testing.assert_close(ours, theirs)


def test_a_gradient_that_lies_in_its_parameter_is_read_first(device):
    whole = torch.randn(70_001, device=device)
    ours, theirs = torch.nn.Parameter(whole[1:]), torch.nn.Parameter(whole[1:].clone())
    ours.grad, theirs.grad = whole[:-1], whole[:-1].clone()
    FusedAdam([ours], 2.0).step(), torch.optim.AdamW([theirs], 2.0).step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("betas", [(0.9, 0.999), (1 - 1e-9, 1 - 1e-10), (0.0, 1e-12)])
def test_rates_in_float64_tensors_are_not_rounded(device, capturable, betas):
    exact = copies(ours := parameters(device), torch.float64)
    lr, *tensors = torch.tensor([0.1, *betas], dtype=torch.float64, device=device)
    optimizers = FusedAdam(ours, lr, tuple(tensors), capturable=capturable), torch.optim.AdamW(exact, 0.1, betas)
    for _ in range(3):
        step_all(*optimizers)
    torch.testing.assert_close(ours, exact, rtol=1e-5, atol=1e-5, check_dtype=False)
    squares = [each.state[side[-1]]["exp_avg_sq"].float() for each, side in zip(optimizers, (ours, exact), strict=True)]
    torch.testing.assert_close(*squares, rtol=2e-6, atol=1e-14 * (1 - betas[1]))


def test_a_model_may_change_its_memory_format_while_it_trains(device):
    model = torch.nn.Conv2d(3, 4, 2, device=device)
    twin = copy.deepcopy(model)
    optimizers = FusedAdam(model.parameters()), torch.optim.AdamW(twin.parameters())
    for memory_format in (torch.contiguous_format, torch.channels_last, torch.contiguous_format):
        model.to(memory_format=memory_format)
        step_all(*optimizers)
        torch.testing.assert_close(model.weight, twin.weight)


@pytest.mark.parametrize("earlier", [0, 1])
def test_a_sparse_gradient_is_named_and_nothing_changes(device, earlier):
    optimizer = FusedAdam(params := parameters(device, shapes=[(8,), (8,)]))
    for _ in range(earlier):
        step_all(optimizer)
    before = copies(params)
    params[0].grad, params[1].grad = torch.ones_like(params[0]), torch.ones_like(params[1]).to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    assert all(map(torch.equal, params, before)) and optimizer.state[params[0]]["step"] == earlier


def test_a_step_allocates_nothing_and_runs_its_closure(device):
    (param,) = parameters(device, shapes=[(100_000,)])
    optimizer = FusedAdam([param])
    assert optimizer.step(lambda: param.sum().backward() or 3) == 3
    with torch.profiler.profile(profile_memory=True, activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert any("adam_step" in event.name for event in profile.events())
    assert not any(event.cpu_memory_usage > 0 or event.device_memory_usage > 0 for event in profile.events())


def test_bad_settings_are_named():
    params = [torch.nn.Parameter(torch.ones(1))]
    for settings in (
        {"lr": -1},
        {"betas": (0.9, 1.0)},
        {"eps": float("nan")},
        {"lr": torch.ones(2)},
        {"differentiable": True},
    ):
        with pytest.raises(ValueError, match=next(iter(settings))):
            FusedAdam(params, **settings)


def test_a_subclass_that_wraps_two_tensors_takes_one_step(device):
    from torch.testing._internal.two_tensor import TwoTensor

    x = torch.ones(3, device=device)
    ours, theirs = (TwoTensor(x.clone(), x.clone()).requires_grad_() for _ in range(2))
    for kind, param in ((FusedAdam, ours), (torch.optim.AdamW, theirs)):
        param.grad = torch.ones_like(param)
        kind([param], lr=0.1).step()
    torch.testing.assert_close([ours.a, ours.b], [theirs.a, theirs.b])
