// One sound kernel, and one for each fault that the machine-code audit looks for. Both vendors' compilers take it.

#ifdef __HIP__
#include <hip/hip_runtime.h>
#endif

#ifdef __HIP__
template <typename Element, int kCount>
using Vector = Element __attribute__((ext_vector_type(kCount)));
struct Sums {
  Vector<float, 8> values;
};
#else
struct Sums {
  float values[4];
};
#endif

__device__ __forceinline__ void multiply(Sums& sums, const float* data) {
#if defined(__GFX9__)
  const auto inputs = *reinterpret_cast<const Vector<_Float16, 4>*>(data);
  sums.values.lo = __builtin_amdgcn_mfma_f32_16x16x16f16(inputs, inputs, sums.values.lo, 0, 0, 0);
#elif defined(__GFX11__)
  const auto inputs = *reinterpret_cast<const Vector<_Float16, 16>*>(data);
  sums.values = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(inputs, inputs, sums.values);
#elif defined(__NVCC__)
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%4}, {%4}, {%0,%1,%2,%3};"
               : "+f"(sums.values[0]), "+f"(sums.values[1]), "+f"(sums.values[2]), "+f"(sums.values[3])
               : "r"(__float_as_uint(*data)));
#endif
}

template <int kMmasInLoop>
__device__ __forceinline__ void work(float* data, int steps) {
  extern __shared__ float tile[];
  Sums sums = {};
  multiply(sums, data + 8 * threadIdx.x);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    tile[threadIdx.x] = data[step + threadIdx.x];
    __syncthreads();
    sums.values[0] += tile[step];
#pragma unroll
    for (int n = 0; n < kMmasInLoop; ++n) multiply(sums, tile + 8 * (threadIdx.x + n));
  }
  reinterpret_cast<Sums*>(data)[threadIdx.x] = sums;
}

#define STATE_SHARED_BYTES(bytes) [[gnu::used]] static __device__ const int dynamic_shared_bytes = bytes

__global__ void __launch_bounds__(128) sound(float* data, int steps) {
  STATE_SHARED_BYTES(32 * 1024);
  work<3>(data, steps);
}

__global__ void __launch_bounds__(128) scalar_loop(float* data, int steps) {
  STATE_SHARED_BYTES(1024);
  work<0>(data, steps);
}

__global__ void __launch_bounds__(128) greedy(float* data, int steps) {
  STATE_SHARED_BYTES(99 * 1024 + 4);
  work<1>(data, steps);
}

__global__ void __launch_bounds__(128) secretive(float* data, int steps) { work<1>(data, steps); }

__global__ void __launch_bounds__(128) spilling(float* data, int steps) {
  STATE_SHARED_BYTES(1024);
  volatile float held[64];
  for (int i = 0; i < steps; ++i) held[i] = data[i];
  work<1>(data, held[threadIdx.x]);
}

__global__ void elementwise_finish_kernel(float* data) { data[threadIdx.x] *= 2; }

__global__ void placeholder() {
#ifdef __HIP__
  __builtin_trap();
#else
  __trap();
#endif
}
