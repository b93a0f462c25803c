"""The right variant of a kernel for each shape: a stored winner, else a learned heuristic, else the default."""

from op_builder.tuning.features import (
    Derived,
    arithmetic_intensity,
    equals,
    in_range,
    multiple_of,
    power_of_two,
    product,
    ratio,
    tensor_features,
    tf32,
)
from op_builder.tuning.tuner import autotune
from op_builder.tuning.workflow import collect, train

__all__ = [
    "Derived",
    "arithmetic_intensity",
    "autotune",
    "collect",
    "equals",
    "in_range",
    "multiple_of",
    "power_of_two",
    "product",
    "ratio",
    "tensor_features",
    "tf32",
    "train",
]
