template <class Element>
__global__ void axpy(Element* y, const Element* x, float a, int64_t count) {
  const int64_t i = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
  if (i < count) y[i] += a * x[i];
}
