"""The device op whose stored forms lie in this folder. Neither it nor they may ever change."""

import torch

import op_builder

SOURCE = "template <class E> __global__ void mark(E* x, float value, int count) { x[count - 1] = value; }\n"


class Sample(op_builder.CUDAOpBuilder):
    NAME = "device_sample"

    def generated_sources(self):
        return {"mark.cu": SOURCE}

    def schemas(self):
        return ["mark(Tensor(a!) x, float value) -> ()"]

    def default_targets(self):
        return "8.0+PTX 9.0"

    def specialize(self, op, x, value):
        return {"T": x.dtype}

    def specializations(self):
        return [{"T": torch.float32}, {"T": torch.bfloat16}]

    def device_kernels(self):
        return {"mark": "mark<T>"}

    def launch(self, op, kernels, x, value):
        kernels.mark(x, value, x.numel(), grid=1, block=1)
