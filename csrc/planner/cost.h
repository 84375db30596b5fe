// What every estimate is made of. Costs are in cycles of one multiprocessor's clock.
#pragma once

#include <cmath>

#include "common/device.h"

namespace fcb {

// Device memory's bandwidth, as the planner's estimates take it.
constexpr double kBytesPerSmCycle = 14;

inline double memory_cycles(double bytes, const DeviceFacts& device) {
  return bytes / (kBytesPerSmCycle * device.multiprocessors);
}

// The time of two kinds of work that overlap, but never perfectly.
inline double soft_maximum(double a, double b) { return std::sqrt(std::hypot(a * a, b * b)); }

// A kernel's parameters, and the cycles that it is estimated to take.
template <class Conv>
struct Choice {
  Conv conv;
  double cycles;
};

// Of a kernel that has next to nothing to do, on an H100.
constexpr double kSmallKernelCycles = 3700;
constexpr double kMergeSumsCycles = kSmallKernelCycles / 2;

}  // namespace fcb
