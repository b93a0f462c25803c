// The 8-bit floating types.
#pragma torch when("k?Float8_\w+|\w*FLOAT8\w*")
#pragma torch uses("Half")
#pragma once

#include "half.h"

#pragma torch copy("torch/headeronly/util/Float8_fnuz_cvt.h")
#pragma torch copy("torch/headeronly/util/Float8_e4m3fn.h")
#pragma torch copy("torch/headeronly/util/Float8_e4m3fnuz.h")
#pragma torch copy("torch/headeronly/util/Float8_e5m2.h")
#pragma torch copy("torch/headeronly/util/Float8_e5m2fnuz.h")
#pragma torch copy("torch/headeronly/util/Float8_e8m0fnu.h")
