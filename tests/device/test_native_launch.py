"""The runtime's launch may be faster than the plain one, and never different."""

import ctypes
import gc
import random

import numpy
import pytest
import torch

from op_builder.live.device.launch import Launcher
from tests.device.support import axpy, kernels_of
from tests.device.test_launches import KERNELS, NAMES, SCALARS


def test_a_usual_launch_runs_no_python_of_ours(device, runtime, monkeypatch):
    ops, y = axpy().load(), torch.ones(3, device=device)
    ops.axpy(y, y, 1.0)
    monkeypatch.setattr(Launcher, "__call__", None)
    ops.axpy(y, y, 1.0)
    with torch.device("meta"):
        ops.axpy(y, y, 1.0)
    assert y.tolist() == [8, 8, 8]


def test_nor_does_one_with_attributes(fake, runtime, monkeypatch):
    fake.is_running = False
    kernels = kernels_of(KERNELS, ["bounded"], torch.ones(1))
    monkeypatch.setattr(Launcher, "__call__", None)
    kernels.bounded(grid=4, block=1, shared=8, cluster=2, cooperative=True, dependent=True)
    assert fake.launches[0][3:] == (8, (2, 1, 1), 0, 1, 1)


@pytest.mark.parametrize("major", [8, 9])
def test_the_native_launch_is_never_different_from_the_plain_one(fake, runtime, major):
    fake.is_running = False
    fake.become(major)
    kernels, draw, x, seen = kernels_of(KERNELS, NAMES, torch.ones(1)), random.Random(0), torch.ones(8), []
    anything = [
        x,
        x[1:],
        x.double(),
        x.int(),
        torch.nn.Parameter(x),
        x[0],
        numpy.ones(2, "f"),
        None,
        True,
        0,
        1,
        -1,
        255,
        2**31,
        2**64,
    ]
    anything += [
        0.5,
        1e39,
        7e4,
        float("nan"),
        numpy.float32(2),
        "1",
        (1, 2, 3),
        [1],
        (2, 0),
        (True, 2.0),
        bytes(16),
        1025,
        50_000,
    ]
    usual = {"axpy": [x, x, 1.0, 8], "scalars": [x.double(), *SCALARS], "pointers": [x, x, x, None], "bounded": []}
    outcomes = set()
    for _ in range(3000):
        name = draw.choice(list(usual))
        launcher = gc.get_referents(getattr(kernels, name))[0][0]  # the first of the parts that it was made from
        fake.on_launch = lambda at, launcher=launcher: seen.extend(
            ctypes.string_at(at[i], p.size) for i, p in enumerate(launcher.parameters)
        )
        given = [*usual[name], draw.choice([2, 32, (132, 33)]), 3, draw.choice([0, None]), draw.choice([None, 2, 16])]
        given += draw.choices([None, True, False], k=2)
        for _ in range(draw.randrange(3)):
            given[draw.randrange(len(given))] = draw.choice(anything)
        *values, grid, block, shared, cluster, cooperative, dependent = given
        values = draw.choice([values[:-1], [*values, 1], *[values] * 18])
        found = []
        more = {"shared": shared, "cluster": cluster, "cooperative": cooperative, "dependent": dependent}
        more = {key: value for key, value in more.items() if value is not None}
        for launch in (getattr(kernels, name), launcher):
            seen.clear(), fake.launches.clear()
            try:
                launch(*values, grid=grid, block=block, **more)
            except RuntimeError as error:
                seen.append(str(error))
            found.append([*seen, *fake.launches])
        assert found[0] == found[1]
        outcomes.add(len(fake.launches))
    assert outcomes == {0, 1}
