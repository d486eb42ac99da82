// The features in this build. A slim build defines ATTNMUX_DISABLED as a sum of flags (tools/config/slim.py).
// Kernels compile the branches of a missing feature out, and the binding refuses a call that asks for one.
#pragma once

#ifndef ATTNMUX_DISABLED
#define ATTNMUX_DISABLED 0
#endif

namespace attnmux::built {

enum Flag {
  backward = 1 << 0,
  alibi = 1 << 1,
  uneven_k = 1 << 2,
  dropout = 1 << 3,
  local = 1 << 4,
  softcap = 1 << 5,
  bias = 1 << 6,
  paged = 1 << 7,
  fp8 = 1 << 8,
  fp16 = 1 << 9,
  mask = 1 << 10,
  sinks = 1 << 11,
  varlen = 1 << 12,
};

constexpr int kDisabled = ATTNMUX_DISABLED;
constexpr bool kBackward = !(kDisabled & backward);
constexpr bool kAlibi = !(kDisabled & alibi);
constexpr bool kUnevenK = !(kDisabled & uneven_k);  // head dims narrower than the kernel that serves them
constexpr bool kDropout = !(kDisabled & dropout);
constexpr bool kLocal = !(kDisabled & local);  // windows
constexpr bool kSoftcap = !(kDisabled & softcap);
constexpr bool kBias = !(kDisabled & bias);  // float masks
constexpr bool kFp8 = !(kDisabled & fp8);
constexpr bool kFp16 = !(kDisabled & fp16);
constexpr bool kMask = !(kDisabled & mask);  // bool masks
constexpr bool kSinks = !(kDisabled & sinks);
constexpr bool kVarlen = !(kDisabled & varlen);

}  // namespace attnmux::built
