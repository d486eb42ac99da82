// Division by a number that the host knows, as one product and a shift.
#pragma once

#include <cstdint>

#include "common/integer.h"

namespace attnmux::portable {

class Divisor {
 public:
  // 0 may be held, but not divided by.
  Divisor(int value = 0) : value_(value) {
    while (int64_t(1) << shift_ < value) ++shift_;
    if (value > 0) multiplier_ = (uint64_t(1) << (32 + shift_)) / value + 1;  // its 33rd bit, always set, is dropped
  }

  ATTNMUX_INLINE operator int() const { return value_; }

  // `number` is not negative.
  friend ATTNMUX_INLINE int operator/(int number, const Divisor& divisor) {
    return (uint32_t(uint64_t(uint32_t(number)) * divisor.multiplier_ >> 32) + number) >> divisor.shift_;
  }

  friend ATTNMUX_INLINE int operator%(int number, const Divisor& divisor) {
    return number - number / divisor * divisor.value_;
  }

 private:
  int value_;
  uint32_t multiplier_ = 0, shift_ = 0;
};

}  // namespace attnmux::portable
