// Kernels whose results are known without the emulator. Each thread reads four words and writes one for each case.

#include <hip/hip_runtime.h>

#include <cstdint>

using u32 = uint32_t;
using u64 = uint64_t;
using half2 = _Float16 __attribute__((ext_vector_type(2)));
using float2v = float __attribute__((ext_vector_type(2)));
using bfloat2 = __bf16 __attribute__((ext_vector_type(2)));
using short2v = short __attribute__((ext_vector_type(2)));

constexpr int kThreads = 128, kMostCases = 96;

#define BOTH __host__ __device__ __forceinline__
#define AS(type, ...) __builtin_bit_cast(type, (__VA_ARGS__))
#define CASE(...) out[count++] = (__VA_ARGS__)

BOTH u32 fold(u64 value) { return value ^ value >> 32; }
BOTH u32 bits(float value) { return AS(u32, value); }
BOTH u32 bits(_Float16 value) { return AS(uint16_t, value); }
__host__ __device__ __attribute__((noinline)) u32 called(u32 a, u32 b) { return a * 3 + b; }

// The host's compiler and processor are the oracle for these.
BOTH void evaluate(const u32* in, u32* out) {
#pragma clang fp contract(off)
  const u32 a = in[0], b = in[1], c = in[2], d = in[3];
  const int i = a, j = b;
  const u64 p = u64{a} << 32 | b, q = u64{c} << 32 | d;
  const float x = i * 0x1p-28f, y = j * 0x1p-29f, z = int(c) * 0x1p-30f;
  const _Float16 g = x, h = y;
  const half2 gh{g, h}, pair = AS(half2, c & 0xbfffbfff);
  const float2v xy{x, y}, yz{y, z};
  const short2v s = AS(short2v, a), t = AS(short2v, b);
  int count = 0;

  CASE(a + b - c), CASE(a * b + c), CASE(u64{a} * b >> 32), CASE(int64_t{i} * j >> 32);
  CASE(a / (b >> (c & 31) | 1)), CASE(i % (j >> (c & 31) | 1)), CASE(a / 7), CASE(i / 24);
  CASE(a << (b & 31) | c), CASE(a >> (b & 31)), CASE(i >> (b & 31)), CASE(__builtin_rotateright32(a, b));
  CASE(a >> 5 & 0x7f), CASE(i << 9 >> 20), CASE((a & b) | (~a & c)), CASE(~(a ^ b) | (c & ~d));
  CASE(i < j ? i : j), CASE(a > b ? a : b), CASE(i < -5 ? -5 : i > 900 ? 900 : i), CASE(i < 0 ? 0u - a : a);
  CASE(a > b ? a - b : 0), CASE(__builtin_elementwise_add_sat(i, j)), CASE((a & 0xffff) * (b & 0xfff) + c);
  CASE(__builtin_popcount(a)), CASE(__builtin_clz(a | 1)), CASE(__builtin_ctz(b | 1 << 31));
  CASE(__builtin_bitreverse32(a)), CASE(__builtin_bswap32(b)), CASE((a & 0xffff0000) | b >> 16);
  CASE(int8_t(a >> 8) + int16_t(b >> 16)), CASE(uint8_t(a >> 16) * uint8_t(b)), CASE(called(a, b));
  CASE(fold(p + q)), CASE(fold(p - q)), CASE(fold(p * q)), CASE(fold(p / (q >> (a & 63) | 1)));
  CASE(fold(p << (c & 63))), CASE(fold(int64_t(p) >> (c & 63))), CASE(int64_t(p) < int64_t(q) ? c : d);
  CASE(fold(int64_t{i} * j + q)), CASE(AS(u32, s + t)), CASE(AS(u32, s.yx * t));
  CASE(AS(u32, __builtin_elementwise_max(s, t)));

  CASE(bits(x + y)), CASE(bits(-x * __builtin_fabsf(y))), CASE(bits(__builtin_fmaf(x, y, -z)));
  CASE(bits(x / (y + 9))), CASE(bits(__builtin_sqrtf(x + 9))), CASE(bits(__builtin_ldexpf(x, j >> 27)));
  CASE(bits(__builtin_fmaxf(__builtin_fmaxf(x, y), z))), CASE(bits(__builtin_fminf(__builtin_fmaxf(x, 0), 1)));
  CASE(bits(__builtin_floorf(x))), CASE(bits(__builtin_rintf(y))), CASE(int(x * 1000)), CASE(bits(float(a)));
  CASE(bits(float(int64_t(p)))), CASE(bits(float(a >> 8 & 255))), CASE(x < y ? a : b), CASE(!(x >= z));
  CASE(__builtin_isnan(AS(float, a | 0x7f000000))), CASE(__builtin_isnormal(AS(float, a & 0x80ffffff)));
  CASE(fold(AS(u64, double{x} * y))), CASE(fold(AS(u64, xy * yz.yx - xy.xx))), CASE(fold(AS(u64, xy * 2 + 1)));
  CASE(bits(g)), CASE(bits(_Float16(g * h))), CASE(bits(float(pair.y))), CASE(g < h);
  CASE(AS(u32, gh)), CASE(AS(u32, half2(gh + pair.yx))), CASE(AS(u32, half2(-gh * pair.xx)));
  CASE(bits(__builtin_fmaf(pair.y, x, pair.x))), CASE(AS(u32, __builtin_convertvector(xy, bfloat2)));
  CASE(bits(float(AS(bfloat2, d & 0xbfffbfff).y)));
  const auto* bytes = reinterpret_cast<const int8_t*>(in);
  CASE(bytes[a & 15]), CASE(AS(u32, short2v{reinterpret_cast<const short*>(in)[b & 7], bytes[c & 15]}));
  u32 sum = 0;
  for (u32 n = 0; n < (a & 7); ++n) sum = sum * 31 + in[n & 3];
  CASE(sum);
}

__global__ void per_lane(const u32* in, u32* out) { evaluate(in + 4 * threadIdx.x, out + kMostCases * threadIdx.x); }

// The inputs are the same across the wave, so the compiler uses the scalar unit.
__global__ void per_wave(const u32* __restrict__ in, u32* __restrict__ out) {
  evaluate(in + 4 * blockIdx.x, out + kMostCases * blockIdx.x);
}

// The order is that of `cross_lane_expectations` in the test.
__global__ void cross_lane(const u32* in, u32* out) {
  const u32 a = in[4 * threadIdx.x], b = in[4 * threadIdx.x + 1];
  out += kMostCases * threadIdx.x;
  int count = 0;
  CASE(__shfl_xor(a, 5)), CASE(__shfl(a, b & 31)), CASE(__builtin_amdgcn_ds_permute(4 * (__lane_id() ^ 9), a));
  CASE(__builtin_amdgcn_ds_swizzle(a, 0x401f)), CASE(__builtin_amdgcn_ds_swizzle(a, 0x801b));
  CASE(__builtin_amdgcn_ds_swizzle(a, 6 << 10 | 1 << 5 | 0x1e));
  CASE(__builtin_amdgcn_update_dpp(b, a, 0xb1, 15, 15, false));      // quad_perm:[1,0,3,2]
  CASE(__builtin_amdgcn_update_dpp(b, a, 0x113, 15, 15, false));     // row_shr:3
  CASE(__builtin_amdgcn_update_dpp(b, a, 0x102, 15, 15, true));      // row_shl:2, zero from outside the row
  CASE(__builtin_amdgcn_update_dpp(b, a, 0x124, 0xa, 3, false));     // row_ror:4, in half the rows and banks
  CASE(b + __builtin_amdgcn_update_dpp(0, a, 0x140, 15, 15, true));  // row_mirror, folded into the sum
  CASE(__builtin_amdgcn_readfirstlane(a)), CASE(__builtin_amdgcn_readlane(a, 19)), CASE(__popcll(__ballot(a & 1)));
#if defined(__gfx950__)
  const auto rows = __builtin_amdgcn_permlane16_swap(a, a, false, false);
  CASE(rows[threadIdx.x & 16 ? 0 : 1]);
#elif defined(__GFX11__) || defined(__GFX12__)
  CASE(__builtin_amdgcn_permlanex16(a, a, 0x76543210, 0xfedcba98, false, false));
#else
  CASE(__shfl_xor(a, 16));
#endif
}

// The test has the compiler turn atomics on one address into a scan across the wave, with DPP of its own choosing.
__global__ void atomics(const u32* in, u32* out) {
  __shared__ u32 shared[2];
  const u32 a = in[4 * threadIdx.x];
  if (threadIdx.x < 2) shared[threadIdx.x] = 0;
  __syncthreads();
  out[kMostCases + threadIdx.x] = atomicAdd(out, a & 255);
  atomicMax(out + 1, a);
  atomicAdd(shared + (a & 1), a >> 24);
  unsafeAtomicAdd(reinterpret_cast<float*>(out) + 2 + (a & 1), float(a >> 24));
  __syncthreads();
  // Which memory this points to is known only at run time, so the store is a flat one.
  u32* volatile anywhere = threadIdx.x < 2 ? shared + threadIdx.x : out + 8;
  const u32 value = *anywhere;
  if (threadIdx.x < 2) out[4 + threadIdx.x] = value;
}

// Reads 100 words through a descriptor that spans them, so that the other threads get zero.
__global__ void buffers(const u32* in, u32* out) {
  const int raw = warpSize == 32 ? 0x31004000 : 0x00020000;
  const auto source = __builtin_amdgcn_make_buffer_rsrc(const_cast<u32*>(in), 0, 400, raw);
  const auto destination = __builtin_amdgcn_make_buffer_rsrc(out, 0, 480, raw);
  const u32 value = __builtin_amdgcn_raw_buffer_load_b32(source, 4 * threadIdx.x, 0, 0);
  __builtin_amdgcn_raw_buffer_store_b32(value + 1, destination, 4 * threadIdx.x, 0, 0);
}

// Copies the input, reversed in pieces of four words, through loads that land in LDS where the target has them.
__global__ void through_lds(const u32* in, u32* out) {
  __shared__ alignas(16) u32 tile[4 * kThreads];
  [[maybe_unused]] const int first = __builtin_amdgcn_readfirstlane(threadIdx.x);
  const u32* source = in + 4 * (kThreads - 1 - threadIdx.x);
#if defined(__gfx950__)
  __builtin_amdgcn_global_load_lds(const_cast<u32*>(source), tile + 4 * first, 16, 0, 0);
#elif defined(__GFX9__)
  for (int word = threadIdx.x; word < 4 * kThreads; word += kThreads) {
    source = in + 4 * (kThreads - 1 - word / 4) + word % 4;
    __builtin_amdgcn_global_load_lds(const_cast<u32*>(source), tile + word - threadIdx.x + first, 4, 0, 0);
  }
#else
  for (int word = 0; word < 4; ++word) tile[4 * threadIdx.x + word] = source[word];
#endif
  __syncthreads();
  for (int word = threadIdx.x; word < 4 * kThreads; word += kThreads) out[word] = tile[word];
}

__global__ void coordinates(const u32*, u32* out) {
  const u32 block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const u32 thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  out[block * blockDim.x * blockDim.y * blockDim.z + thread] = gridDim.z << 16 | block << 8 | thread;
}

#define LAUNCHER(kernel, grid, block) \
  extern "C" void launch_##kernel(const u32* in, u32* out) { kernel<<<grid, block>>>(in, out); }

LAUNCHER(per_lane, 1, kThreads)
LAUNCHER(per_wave, kThreads, 1)
LAUNCHER(cross_lane, 1, kThreads)
LAUNCHER(atomics, 1, kThreads)
LAUNCHER(buffers, 1, kThreads)
LAUNCHER(through_lds, 1, kThreads)
LAUNCHER(coordinates, dim3(2, 3, 4), dim3(5, 7, 3))

extern "C" void launch_on_host(const u32* in, u32* out) {
  for (int thread = 0; thread < kThreads; ++thread) evaluate(in + 4 * thread, out + kMostCases * thread);
}
