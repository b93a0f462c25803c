#include "rows.h"

void rms_norm_backward(op_builder::TensorView grad, op_builder::TensorView x, op_builder::TensorView weight,
                       double eps, op_builder::TensorView grad_x, op_builder::TensorView partial) {
  rms::with_backward(grad, x, weight, eps, grad_x, partial, [](const auto& backward) {
    op_builder::parallel_for(0, backward.parts, 1, [backward](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        for (int64_t row = part; row < backward.rows; row += backward.parts) {
          float squares = 0, dot = 0;
          backward.add_sums(row, 0, 1, squares, dot);
          backward.write(row, 0, 1, squares, dot);
        }
      }
    });
  });
}
