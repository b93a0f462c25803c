"""The bundled ops. Each is built at its first call, for the CPU, CUDA, ROCm or SYCL."""

from op_builder.ops.adam import FusedAdam
from op_builder.ops.bitmask import apply_token_bitmask_inplace
from op_builder.ops.normalization import rms_norm

__all__ = ["FusedAdam", "apply_token_bitmask_inplace", "rms_norm"]
