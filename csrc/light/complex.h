// c10::complex, which brings Thrust into a CUDA source.
#pragma torch when("complex|AT_\w*COMPLEX\w*|k?Complex(Half|Float|Double)")
#pragma torch uses("Half")
#pragma once

#include "half.h"

#define OP_BUILDER_LIGHT_COMPLEX

#pragma torch copy_with_includes("torch/headeronly/util/complex.h")
#pragma torch copy("c10/util/complex.h")
#define C10_INTERNAL_INCLUDE_COMPLEX_REMAINING_H
#pragma torch copy("c10/util/complex_math.h")
#pragma torch copy("c10/util/complex_utils.h")
#undef C10_INTERNAL_INCLUDE_COMPLEX_REMAINING_H
