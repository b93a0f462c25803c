// LOG and CHECK, what TORCH_CHECK_EQ and its kin write to, and the printing of a std::vector or std::pair.
#pragma once

#include "checks.h"

#ifndef CAFFE2_LOG_THRESHOLD
#pragma torch take("c10/util/Logging.h", "#define CAFFE2_LOG_THRESHOLD")
#endif
#pragma torch copy("c10/util/logging_common.h")
#pragma torch copy("c10/util/logging_is_not_google_glog.h") \
    without("INSTANTIATE_FOR_CONTAINER(std::map)", "INSTANTIATE_FOR_CONTAINER(std::set)")
