// The planner: a graph and a GPU's facts go in, and a program comes out. It needs no GPU.
#pragma once

#include "program/program.h"

namespace fcb {

enum class Route : int32_t { kFolded, kRecomputed, kCorrelated, kGram, kStored, kLibrary };
inline constexpr std::array kRouteNames{"folded", "recomputed", "correlated",
                                        "gram",   "stored",     "library"};

struct Target {
  DeviceFacts device;
  std::optional<Route> forced;  // For every layer, with all the fusion across layers that it has.
  bool allows_tf32;
  bool has_red_zones;
  std::string family;  // Where it competes with another, it wins whatever it costs.
};

// Why there are no kernels for a node.
struct Obstacle {
  int32_t node;
  const char* reason;
};

std::variant<Program, Obstacle> plan(Graph graph, const Target& target);

}  // namespace fcb
