// TORCH_CHECK and its kin, and the exceptions that they raise.
#pragma once

#include <atomic>
#include <memory>

#include "macros.h"

#pragma torch copy("c10/util/StringUtil.h") without("void printQuotedString(")
#pragma torch copy("torch/headeronly/util/Exception.h")
#pragma torch copy("c10/util/Lazy.h")
#pragma torch copy("c10/util/Backtrace.h")
#pragma torch copy("c10/util/Exception.h") \
    without("class C10_API Warning", "= Warning::", "C10_API warn(", "namespace WarningUtils")

#include "warnings.h"
