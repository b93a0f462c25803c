// For ATen and stable ops: torch's registration macros, in the builder's NAMESPACE with its name suffix.
// Include torch's <torch/library.h> or <torch/csrc/stable/library.h> as well.
#pragma once

// torch's macros paste their namespace, so OP_BUILDER_NAMESPACE has to be expanded before it gets there.
#define OP_BUILDER_EXPANDED(macro, ...) macro(__VA_ARGS__)

#if defined(TORCH_TARGET_VERSION)
#define OP_BUILDER_LIBRARY(m) OP_BUILDER_EXPANDED(STABLE_TORCH_LIBRARY, OP_BUILDER_NAMESPACE, m)
#define OP_BUILDER_LIBRARY_IMPL(key, m) \
  OP_BUILDER_EXPANDED(STABLE_TORCH_LIBRARY_IMPL, OP_BUILDER_NAMESPACE, key, m)
#else
#define OP_BUILDER_LIBRARY(m) OP_BUILDER_EXPANDED(TORCH_LIBRARY, OP_BUILDER_NAMESPACE, m)
#define OP_BUILDER_LIBRARY_IMPL(key, m) OP_BUILDER_EXPANDED(TORCH_LIBRARY_IMPL, OP_BUILDER_NAMESPACE, key, m)
#endif
