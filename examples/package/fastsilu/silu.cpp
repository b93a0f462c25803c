#include <math.h>
#include <op_builder/tensor.h>

template <class Body>
void for_each(op_builder::TensorView x, Body body) {
  op_builder::parallel_for(0, x.numel(), 8192, [body](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i);
  });
}

#include "silu.h"
