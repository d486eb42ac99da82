// Small kernels that are right when `bug` is 0, and have one planted fault for each other value.

#include <hip/hip_runtime.h>

#include <cstdio>

constexpr int kThreads = 128;

// out[i] = in[i] + in[mirror of i in its block], passed through LDS twice.
__global__ void mirror(const float* in, float* out, int count, int bug) {
  __shared__ float tile[kThreads];
  const int thread = threadIdx.x, index = blockIdx.x * blockDim.x + thread;
  const float own = index < count + (bug == 1) ? in[index] : 0;  // 1: reads past the input
  if (bug != 2 || thread != 77) tile[thread] = own;              // 2: leaves a slot unwritten
  if (bug != 3) __syncthreads();                                 // 3: reads may overtake writes
  const float other = tile[kThreads - 1 - thread + (bug == 4)];  // 4: reads past the tile
  if (bug != 5) __syncthreads();                                 // 5: writes may overtake reads
  tile[bug == 6 ? thread % 64 : thread] = own + other;           // 6: two waves write one slot
  __syncthreads();
  if (index < count) out[index - (bug == 7)] = tile[thread];  // 7: writes before the output
  if (bug == 8) __builtin_trap();
  if (bug == 9) asm volatile("s_sethalt 1");
}

// Every wave may clear the flag, as they agree on the value. Input of zeros leaves it as it was cleared.
__global__ void any_set(const float* in, float* out, int, int bug) {
  __shared__ int flag;
  flag = 0;
  if (!bug) __syncthreads();  // 1: a wave may clear what another has set
  atomicOr(&flag, in[threadIdx.x] != 0);
  __syncthreads();
  out[threadIdx.x] = flag;
}

// Indexing a private array at run time puts it in scratch.
__global__ void private_lookup(const float* in, float* out, int, int bug) {
  volatile float table[40];
  for (int i = 0; i < 40; ++i) table[i] = in[threadIdx.x] * i;
  out[threadIdx.x] = table[threadIdx.x % 40 + 100 * bug];
}

__global__ void wave_sum(const float* in, float* out, int, int bug) {
  float sum = in[threadIdx.x];
  for (int step = (bug ? 32 : warpSize) / 2; step; step /= 2) sum += __shfl_xor(sum, step);  // 1: assumes 32 lanes
  out[threadIdx.x] = sum;
}

// Blocks take turns, last first, to append their number to a decimal in out[1]; out[0] counts the turns.
__global__ void take_turns(const float*, float* out, int, int bug) {
  if (threadIdx.x == 0) {
    const float turn = gridDim.x - 1 - blockIdx.x + bug;  // 1: nobody goes first
    while (__hip_atomic_load(out, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_AGENT) != turn) {
    }
    out[1] = out[1] * 10 + blockIdx.x;
    __hip_atomic_store(out, turn + 1, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_AGENT);
  }
  __syncthreads();
}

#define LAUNCHER(kernel)                                                                                         \
  extern "C" int launch_##kernel(const float* in, float* out, int count, int bug, int blocks, int dynamic_lds) { \
    kernel<<<blocks, kThreads, dynamic_lds>>>(in, out, count, bug);                                              \
    return hipGetLastError();                                                                                    \
  }

LAUNCHER(mirror)
LAUNCHER(any_set)
LAUNCHER(private_lookup)
LAUNCHER(wave_sum)
LAUNCHER(take_turns)

// Launches from an image through the module API, with the arguments listed or packed.
extern "C" int launch_from_image(const void* image, const char* name, const float* in, float* out, bool packed) {
  hipModule_t module;
  hipFunction_t function;
  if (hipError_t error = hipModuleLoadData(&module, image)) return error;
  if (hipError_t error = hipModuleGetFunction(&function, module, name)) return error;
  struct {
    const float* in;
    float* out;
    int count, bug;
  } arguments{in, out, kThreads, 0};
  size_t size = sizeof arguments;
  void* list[] = {&arguments.in, &arguments.out, &arguments.count, &arguments.bug};
  void* extra[] = {HIP_LAUNCH_PARAM_BUFFER_POINTER, &arguments, HIP_LAUNCH_PARAM_BUFFER_SIZE, &size,
                   HIP_LAUNCH_PARAM_END};
  return hipModuleLaunchKernel(function, 1, 1, 1, kThreads, 1, 1, 0, nullptr, packed ? nullptr : list,
                               packed ? extra : nullptr);
}

// Returns the current device's ordinal, and writes what it is.
extern "C" int describe_device(char* text, size_t size) {
  int device = -1, lanes = 0;
  hipDeviceProp_t properties;
  if (hipGetDevice(&device) || hipGetDeviceProperties(&properties, device)) return -1;
  if (hipDeviceGetAttribute(&lanes, hipDeviceAttributeWarpSize, device)) return -1;
  snprintf(text, size, "%s %d %d", properties.gcnArchName, properties.multiProcessorCount, lanes);
  return device;
}
