// Stands in for torch/extension.h.
#pragma once

// Python.h includes these. With math.h, sqrt() of a float is a float.
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

#include "all.h"
#include "module.h"
