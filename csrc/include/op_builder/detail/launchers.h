// Most files end with a function that launches their kernels. With these it compiles, and is dropped as
// nothing calls it. None has a body, so a kernel that reaches one does not build.
#pragma once

// NVRTC turns <<<...>>> into calls of these two. CUDA's own header may then define them, under other names.
extern "C" __device__ void* cudaGetParameterBufferV2(void*, dim3, dim3, unsigned);
extern "C" __device__ cudaError_t cudaLaunchDeviceV2(void*, cudaStream_t);
#define cudaGetParameterBufferV2 cudaGetParameterBufferV2_of_the_toolkit
#define cudaLaunchDeviceV2 cudaLaunchDeviceV2_of_the_toolkit

// As templates, they give way to that header's.
template <class = void>
__device__ cudaError_t cudaGetLastError();
template <class = void>
__device__ cudaError_t cudaPeekAtLastError();
template <class = void>
__device__ cudaError_t cudaDeviceSynchronize();
template <class = void>
__device__ cudaError_t cudaStreamSynchronize(cudaStream_t);
template <class = void>
__device__ const char* cudaGetErrorString(cudaError_t);
