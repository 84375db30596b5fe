// A cache of launches. A run of launches that keeps coming back with the same addresses and scalars
// is captured as a CUDA graph, and replayed from then on.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "common/stream.h"

namespace fcb {

// Any thread may call it.
class ReplayCache {
 public:
  // All that the launches depend on, but for the stream.
  using Key = std::vector<uint64_t>;

  enum class Outcome { kReplayed, kWorthCapturing, kWorthMoving, kMissed };

  ReplayCache();
  ~ReplayCache();

  // Launches the key's graph if it has one. Inside the caller's own capture it always misses.
  Outcome replay(const Stream& stream, const Key& key);

  // Captures what `launch` enqueues on the stream that it is given, and runs nothing. `launch`
  // returns false, or throws, if it cannot be captured; then nothing is ever captured again. If it
  // `moves`, the key takes over another's graph, which costs less than a new one.
  void capture(const Stream& stream, const Key& key, bool moves,
               const std::function<bool(const Stream&)>& launch);

 private:
  struct State;
  const std::unique_ptr<State> state_;
};

// For the whole process.
struct ReplayCounts {
  int64_t replays, captures, moves, graphs;  // `graphs` are alive now.
};
ReplayCounts count_replays();

}  // namespace fcb
