// cuBLAS, and torch's handle for it.
#pragma torch when("(?i)\w*(cublas|cudablas)\w*")
#pragma torch uses("Half")
#pragma once

#include <cublas_v2.h>

#include "cuda.h"

#pragma torch take("ATen/cuda/Exceptions.h", "#define TORCH_CUDABLAS_CHECK(")

namespace at::cuda {
#pragma torch take("ATen/cuda/CUDAContextLight.h", "cublasHandle_t getCurrentCUDABlasHandle(")
namespace blas {
#pragma torch take("ATen/cuda/Exceptions.h", "const char* _cublasGetErrorEnum(")
}
}  // namespace at::cuda
