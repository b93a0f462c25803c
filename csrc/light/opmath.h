// Stands in for ATen/OpMathType.h.
#pragma torch when("ATen/OpMathType.h")
#pragma once

#include "core.h"

#pragma torch copy("ATen/OpMathType.h")
