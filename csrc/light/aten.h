// Stands in for ATen/ATen.h.
#pragma once

#include <stdlib.h>
#ifdef __CUDACC__
#include <cuda.h>
#endif

#include "core.h"
