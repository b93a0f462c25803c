// Stands in for ATen/cuda/CUDAContext.h.
#pragma once

// cuBLAS's header includes it.
#include <math.h>

#include "blas.h"
#include "cuda.h"
