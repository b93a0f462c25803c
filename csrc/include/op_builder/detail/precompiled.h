// What a precompiled header is made from. The macro names one of torch's headers.
#include OP_BUILDER_PRECOMPILED
