"""What the tests of FusedAdam share."""

import torch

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
