// The wgmma instruction for each accumulator width in use. Inline PTX must spell out every register, hence the macros.
#pragma once

#include <cstdint>
#include <type_traits>

#include "common/params.h"

namespace attnmux::arch {

// d (+)= a * b, 64 rows by kColumns, 16 deep. `a` is a descriptor or four registers; `b` is a descriptor.
template <int kColumns>
struct Wgmma;

#define ATTNMUX_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
// clang-format off
#define ATTNMUX_SLOTS_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define ATTNMUX_VALUES_16 ATTNMUX_FOUR(0), ATTNMUX_FOUR(4), ATTNMUX_FOUR(8), ATTNMUX_FOUR(12)
#define ATTNMUX_SLOTS_28 ATTNMUX_SLOTS_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27"
#define ATTNMUX_VALUES_28 ATTNMUX_VALUES_16, ATTNMUX_FOUR(16), ATTNMUX_FOUR(20), ATTNMUX_FOUR(24)
#define ATTNMUX_SLOTS_32 ATTNMUX_SLOTS_28 ", %28, %29, %30, %31"
#define ATTNMUX_VALUES_32 ATTNMUX_VALUES_28, ATTNMUX_FOUR(28)
#define ATTNMUX_SLOTS_40 ATTNMUX_SLOTS_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define ATTNMUX_VALUES_40 ATTNMUX_VALUES_32, ATTNMUX_FOUR(32), ATTNMUX_FOUR(36)
#define ATTNMUX_SLOTS_48 ATTNMUX_SLOTS_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define ATTNMUX_VALUES_48 ATTNMUX_VALUES_40, ATTNMUX_FOUR(40), ATTNMUX_FOUR(44)
#define ATTNMUX_SLOTS_56 ATTNMUX_SLOTS_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define ATTNMUX_VALUES_56 ATTNMUX_VALUES_48, ATTNMUX_FOUR(48), ATTNMUX_FOUR(52)
#define ATTNMUX_SLOTS_64 ATTNMUX_SLOTS_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define ATTNMUX_VALUES_64 ATTNMUX_VALUES_56, ATTNMUX_FOUR(56), ATTNMUX_FOUR(60)
#define ATTNMUX_SLOTS_96 ATTNMUX_SLOTS_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define ATTNMUX_VALUES_96 ATTNMUX_VALUES_64, \
  ATTNMUX_FOUR(64), ATTNMUX_FOUR(68), ATTNMUX_FOUR(72), ATTNMUX_FOUR(76), \
  ATTNMUX_FOUR(80), ATTNMUX_FOUR(84), ATTNMUX_FOUR(88), ATTNMUX_FOUR(92)
#define ATTNMUX_SLOTS_128 ATTNMUX_SLOTS_96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define ATTNMUX_VALUES_128 ATTNMUX_VALUES_96, \
  ATTNMUX_FOUR(96), ATTNMUX_FOUR(100), ATTNMUX_FOUR(104), ATTNMUX_FOUR(108), \
  ATTNMUX_FOUR(112), ATTNMUX_FOUR(116), ATTNMUX_FOUR(120), ATTNMUX_FOUR(124)

#define ATTNMUX_ISSUE(columns, values, operands, ...)                                                    \
  if constexpr (std::is_same_v<Element, BFloat16>) {                                                     \
    ATTNMUX_ISSUE_AS("bf16.bf16", columns, values, operands, __VA_ARGS__);                               \
  } else {                                                                                               \
    ATTNMUX_ISSUE_AS("f16.f16", columns, values, operands, __VA_ARGS__);                                 \
  }
#define ATTNMUX_ISSUE_AS(types, columns, values, operands, ...)                                          \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %" #values ", 0; wgmma.mma_async.sync.aligned.m64n" #columns \
               "k16.f32." types " {" ATTNMUX_SLOTS_##values "}, " operands "; }"                         \
               : ATTNMUX_VALUES_##values : "r"(uint32_t(accumulate)), __VA_ARGS__)

// n1 to n6 are the operand numbers after `values`.
#define ATTNMUX_WGMMA(columns, values, n1, n2, n3, n4, n5, n6)                                       \
  template <>                                                                                            \
  struct Wgmma<columns> {                                                                                \
    template <typename Element, int kTransposeA, int kTransposeB>                                        \
    static __device__ __forceinline__ void issue(float (&d)[values], uint64_t a, uint64_t b, bool accumulate) { \
      ATTNMUX_ISSUE(columns, values, "%" #n1 ", %" #n2 ", p, 1, 1, %" #n3 ", %" #n4,                     \
                    "l"(a), "l"(b), "n"(kTransposeA), "n"(kTransposeB))                                  \
    }                                                                                                    \
    template <typename Element, int kTransposeB>                                                         \
    static __device__ __forceinline__ void issue(float (&d)[values], const uint32_t* a, uint64_t b, bool accumulate) { \
      ATTNMUX_ISSUE(columns, values, "{%" #n1 ", %" #n2 ", %" #n3 ", %" #n4 "}, %" #n5 ", p, 1, 1, %" #n6, \
                    "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kTransposeB))                \
    }                                                                                                    \
  };
// clang-format on

ATTNMUX_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
ATTNMUX_WGMMA(56, 28, 29, 30, 31, 32, 33, 34)
ATTNMUX_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
ATTNMUX_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
ATTNMUX_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
ATTNMUX_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
ATTNMUX_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
ATTNMUX_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
ATTNMUX_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)

}  // namespace attnmux::arch
