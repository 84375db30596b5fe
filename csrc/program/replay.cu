// One mutex guards the bookkeeping of all caches, so that any of them can evict another's graph.
// It is never held across a call into CUDA or Python, so nobody waits long for it.
#include <cuda.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>
#include <utility>

#include "common/capture.h"
#include "common/launch.cuh"
#include "program/replay.h"

namespace fcb {
namespace {

constexpr int kCaptureCost = 3;  // In direct runs.
// Moving a graph to another key takes the credit of so many replays. A graph holds that of a few
// moves, since a loop that is disturbed needs some steps to settle.
constexpr int kMoveCost = 5, kMostCredit = 20;
// A graph gives way only to a key that came this often while the graph was never used. So keys
// that take turns never evict each other, however many they are and however slow a step is. And a
// capture adds a tenth to these runs at the worst.
constexpr int kSightingsToEvict = 32;
constexpr size_t kRememberedKeys = 128;
// Equal blocks of a model share a program, and each has keys of its own.
constexpr size_t kGraphsPerCache = 32;
// The driver keeps each node's parameters, on the device too, where PyTorch cannot reclaim them.
// There is room for 26 training steps of ResNet-50, in graphs of 32 kernels or more.
constexpr size_t kNodesPerProcess = 16384, kGraphsPerProcess = 512;

struct Graph;
using Graphs = std::list<Graph>;
using OwnGraphs = std::vector<Graphs::iterator>;

struct Graph {
  uint64_t context = 0;
  ReplayCache::Key key;
  cudaGraphExec_t executable = nullptr;
  size_t nodes = 0;
  OwnGraphs* owner = nullptr;
  uint64_t last_used = 0;
  std::atomic<int> users{0};  // Threads that launch it or are about to. Rises under Pool::mutex.
  std::mutex launching;       // CUDA's graph objects are not thread-safe.
};

struct Sighting {
  uint64_t hash = 0;
  int count = 0;
  uint64_t counted_since = 0, last_seen = 0;
};

struct CaptureStream {
  uint64_t context;
  cudaStream_t handle;
};

struct Pool {
  std::mutex mutex;
  uint64_t clock = 0;  // Counts the calls of all caches.
  Graphs cached;       // The least recently used comes first.
  Graphs retired;      // No cache has them, and they wait for destroy_retired().
  size_t cached_nodes = 0;
  int64_t replays = 0, captures = 0, moves = 0;
  // Never destroyed, since a cuDNN handle may still be set to one.
  std::vector<CaptureStream> idle_streams;
  // Null before the first capture. Null again in a forked child, which must not call CUDA.
  decltype(cuCtxGetId)* get_context_id = nullptr;

  bool full() const {
    return cached.size() >= kGraphsPerProcess || cached_nodes >= kNodesPerProcess;
  }

  void retire(Graphs::iterator graph) {
    graph->owner->erase(std::find(graph->owner->begin(), graph->owner->end(), graph));
    cached_nodes -= graph->nodes;
    retired.splice(retired.end(), cached, graph);
  }
};

// Never destroyed, since caches and threads may outlive the static destructors.
Pool& pool() {
  static Pool* const instance = [] {
    pthread_atfork([] { pool().mutex.lock(); }, [] { pool().mutex.unlock(); },
                   [] {
                     pool().get_context_id = nullptr;
                     pool().mutex.unlock();
                   });
    return new Pool;
  }();
  return *instance;
}

// Destroys only graphs of the thread's current context, and the others wait for a thread of theirs.
// Their context may be gone, and on a thread that has none the runtime would create one.
// CUDA lets a graph that is in flight finish.
void destroy_retired() {
  std::unique_lock lock(pool().mutex);
  const auto get_context_id = pool().get_context_id;
  if (!get_context_id || pool().retired.empty()) return;
  lock.unlock();
  unsigned long long context = 0;
  if (get_context_id(nullptr, &context) != CUDA_SUCCESS) return;

  Graphs doomed;
  lock.lock();
  for (auto next = pool().retired.begin(); next != pool().retired.end();) {
    const auto graph = next++;
    if (graph->context == context && graph->users == 0) {
      doomed.splice(doomed.end(), pool().retired, graph);
    }
  }
  lock.unlock();
  const ScopedCaptureMode relaxed(cudaStreamCaptureModeRelaxed);
  for (const Graph& graph : doomed) succeeded(cudaGraphExecDestroy(graph.executable));
}

// Non-blocking, or capturing on it would forbid every thread to use the legacy stream.
CaptureStream borrow_stream(uint64_t context) {
  {
    const std::lock_guard lock(pool().mutex);
    std::vector<CaptureStream>& idle = pool().idle_streams;
    for (auto stream = idle.begin(); stream != idle.end(); ++stream) {
      if (stream->context != context) continue;
      const CaptureStream found = *stream;
      idle.erase(stream);
      return found;
    }
  }
  CaptureStream created{context, nullptr};
  check(cudaStreamCreateWithFlags(&created.handle, cudaStreamNonBlocking), "creating a stream");
  return created;
}

using Launch = std::function<bool(const Stream&)>;

// Returns null on failure, and leaves the stream out of capture either way.
cudaGraph_t record(const Stream& stream, const Launch& launch) {
  const ScopedCaptureMode strict(cudaStreamCaptureModeThreadLocal);
  const auto handle = static_cast<cudaStream_t>(stream.handle);
  if (!succeeded(cudaStreamBeginCapture(handle, cudaStreamCaptureModeThreadLocal))) return nullptr;
  bool complete = false;
  try {
    complete = launch(stream);
  } catch (...) {  // The caller's direct launch reports an error that is not the capture's fault.
  }
  cudaGraph_t recording = nullptr;
  if (!succeeded(cudaStreamEndCapture(handle, &recording))) return nullptr;
  if (complete) return recording;
  succeeded(cudaGraphDestroy(recording));
  return nullptr;
}

// An executable that the graph has is updated, which leaves its launches in flight as they are.
// After a failure it has none.
bool instantiate(Stream stream, const Launch& launch, Graph& graph) {
  const ScopedCaptureMode relaxed(cudaStreamCaptureModeRelaxed);
  const CaptureStream borrowed = borrow_stream(stream.context);
  stream.handle = borrowed.handle;
  const cudaGraph_t recording = record(stream, launch);
  {
    const std::lock_guard lock(pool().mutex);
    pool().idle_streams.push_back(borrowed);
  }
  cudaGraphExecUpdateResultInfo result;
  if (graph.executable &&
      !(recording && succeeded(cudaGraphExecUpdate(graph.executable, recording, &result)))) {
    succeeded(cudaGraphExecDestroy(std::exchange(graph.executable, nullptr)));
  }
  if (!recording) return false;
  // Without flags, the kernels have the priority of the stream that the graph is launched on.
  const bool done = graph.executable ||
                    (succeeded(cudaGraphGetNodes(recording, nullptr, &graph.nodes)) &&
                     succeeded(cudaGraphInstantiateWithFlags(&graph.executable, recording, 0)));
  succeeded(cudaGraphDestroy(recording));
  return done;
}

uint64_t hash_of(uint64_t context, const ReplayCache::Key& key) {
  const auto mix = [](uint64_t value) { return (value ^ value >> 32) * 0x9e3779b97f4a7c15; };
  uint64_t hash = mix(context);
  for (const uint64_t word : key) hash = mix(hash ^ word);
  return hash;
}

}  // namespace

// Pool::mutex guards all but `unreplayable`.
struct ReplayCache::State {
  OwnGraphs graphs;
  std::vector<Sighting> sightings;
  int credit = 0;  // In replays.
  bool capturing = false;
  std::atomic<bool> unreplayable{false};

  OwnGraphs::iterator find(uint64_t context, const Key& key) {
    return std::find_if(graphs.begin(), graphs.end(), [&](Graphs::iterator graph) {
      return graph->context == context && graph->key == key;
    });
  }

  bool has_room() const { return graphs.size() < kGraphsPerCache && !pool().full(); }

  Graphs::iterator least_recently_used() const {
    return *std::min_element(graphs.begin(), graphs.end(),
                             [](auto a, auto b) { return a->last_used < b->last_used; });
  }

  // Evicts only graphs that were last used before `time`.
  bool make_room(uint64_t time) {
    while (!has_room()) {
      const auto oldest =
          graphs.size() < kGraphsPerCache ? pool().cached.begin() : least_recently_used();
      if (oldest->last_used >= time) return false;
      pool().retire(oldest);
    }
    return true;
  }

  // Takes a graph out of the cache, to be moved to another key.
  bool take_graph(uint64_t context, Graphs& taken) {
    if (graphs.empty()) return false;
    const auto graph = least_recently_used();
    if (graph->context != context || graph->users > 0) return false;
    pool().retire(graph);
    taken.splice(taken.end(), pool().retired, graph);
    credit -= kMoveCost;
    return true;
  }

  // A new key takes the place of the one that was not seen for longest.
  Sighting& sighting_of(uint64_t hash) {
    Sighting* oldest = sightings.data();
    for (Sighting& sighting : sightings) {
      if (sighting.hash == hash) return sighting;
      if (sighting.last_seen < oldest->last_seen) oldest = &sighting;
    }
    if (sightings.size() < kRememberedKeys) oldest = &sightings.emplace_back();
    return *oldest = {hash};
  }

  // A key gets a graph of its own once its misses have cost as much as a capture. Until then it
  // may take over another's: in a loop that has been replaying, a new key most likely means that
  // the allocations have moved for good. Keys that take turns soon use up the credit for that.
  Outcome count_miss(uint64_t hash, uint64_t now) {
    Sighting& sighting = sighting_of(hash);
    sighting.last_seen = now;
    if (++sighting.count == 1) sighting.counted_since = now;
    if (capturing) return Outcome::kMissed;
    if (sighting.count < kCaptureCost) {
      const bool moves = credit >= kMoveCost && graphs.size() < kGraphsPerCache;
      return moves ? Outcome::kWorthMoving : Outcome::kMissed;
    }
    if (!has_room()) {
      if (sighting.count < kSightingsToEvict) return Outcome::kMissed;
      sighting.count = 0;
      if (!make_room(sighting.counted_since)) return Outcome::kMissed;
    }
    // Other threads miss while this one gets ready to capture, but not for ever if it never does.
    sighting.count = -kSightingsToEvict;
    return Outcome::kWorthCapturing;
  }
};

ReplayCache::ReplayCache() : state_(std::make_unique<State>()) {}

ReplayCache::~ReplayCache() {
  {
    const std::lock_guard lock(pool().mutex);
    if (state_->graphs.empty()) return;
    while (!state_->graphs.empty()) pool().retire(state_->graphs.back());
  }
  destroy_retired();
}

ReplayCache::Outcome ReplayCache::replay(const Stream& stream, const Key& key) {
  if (state_->unreplayable || is_capturing(stream)) return Outcome::kMissed;

  std::unique_lock lock(pool().mutex);
  const uint64_t now = ++pool().clock;
  const auto found = state_->find(stream.context, key);
  if (found == state_->graphs.end()) return state_->count_miss(hash_of(stream.context, key), now);
  Graph& graph = **found;
  graph.last_used = now;
  state_->credit = std::min<int>(state_->credit + 1, kMostCredit * state_->graphs.size());
  ++graph.users;
  ++pool().replays;
  pool().cached.splice(pool().cached.end(), pool().cached, *found);
  lock.unlock();

  graph.launching.lock();
  const cudaError_t launched =
      cudaGraphLaunch(graph.executable, static_cast<cudaStream_t>(stream.handle));
  graph.launching.unlock();
  --graph.users;
  check(launched, "launching a graph");
  return Outcome::kReplayed;
}

void ReplayCache::capture(const Stream& stream, const Key& key, bool moves, const Launch& launch) {
  State& state = *state_;
  Graphs fresh(moves ? 0 : 1);
  std::unique_lock lock(pool().mutex);
  if (state.unreplayable || state.capturing) return;
  if (state.find(stream.context, key) != state.graphs.end()) return;
  if (!(moves ? state.take_graph(stream.context, fresh) : state.has_room())) return;
  state.capturing = true;
  lock.unlock();
  destroy_retired();

  try {
    const auto get_context_id = driver_function<decltype(cuCtxGetId)>("cuCtxGetId");
    Graph& graph = fresh.front();
    graph.context = stream.context;
    graph.key = key;
    graph.owner = &state.graphs;
    if (instantiate(stream, launch, graph)) {
      const uint64_t hash = hash_of(stream.context, key);
      const std::lock_guard guard(pool().mutex);
      if (!moves) state.sighting_of(hash) = {};
      state.graphs.push_back(fresh.begin());
      state.capturing = false;
      graph.last_used = ++pool().clock;
      pool().get_context_id = get_context_id;
      pool().cached_nodes += graph.nodes;
      pool().cached.splice(pool().cached.end(), fresh);
      ++(moves ? pool().moves : pool().captures);
      return;
    }
  } catch (const std::exception&) {  // Replay is optional, so this is a failure like any other.
  }
  state.unreplayable = true;
  lock.lock();
  if (fresh.front().executable) pool().retired.splice(pool().retired.end(), fresh);
  while (!state.graphs.empty()) pool().retire(state.graphs.back());
  lock.unlock();
  destroy_retired();
}

ReplayCounts count_replays() {
  const std::lock_guard lock(pool().mutex);
  const auto graphs = static_cast<int64_t>(pool().cached.size() + pool().retired.size());
  return {pool().replays, pool().captures, pool().moves, graphs};
}

}  // namespace fcb
