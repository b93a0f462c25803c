// Stands in for the smaller headers of ATen and c10.
#pragma once

#include "blob.h"
#include "guard.h"
#include "indexing.h"
#include "logging.h"
#include "modes.h"
#include "parallel.h"
#include "tensor.h"
