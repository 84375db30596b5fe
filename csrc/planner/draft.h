// One way to run one node: the buffers and steps that it would add to the program.
#pragma once

#include <unordered_map>

#include "planner/edges.h"
#include "planner/planner.h"

namespace fcb {

class Draft;

// The program so far.
struct Outline {
  Graph graph;  // A value gets the channels that its writer pads it with.
  const Target& target;
  Program program;
  Buffers buffer_of;                                   // By ValueId.
  std::unordered_multimap<BufferId, BufferId> copies;  // That forward has made of each buffer.
  std::vector<std::vector<int32_t>> readers;  // By ValueId: a node for each read of an image.
  std::vector<const Draft*> writers;          // By ValueId. Null for an argument.

  int32_t next_node() const { return program.decisions.size(); }
};

class Draft {
 public:
  // The node writes `output` with this layout, and gets `grad_output` with it.
  Draft(const Outline& outline, ValueId value, const Layout& layout);

  const DeviceFacts& device() const { return outline_->target.device; }
  const Layout& layout(BufferId id) const { return buffer(id).layout; }
  BufferId buffer_of(ValueId value) const;
  bool needs_grad() const { return grad_output != kAbsent; }
  bool needs_grad(ValueId value) const;
  const Layout& gradient_layout(ValueId value) const;

  BufferId tensor(const char* name, const Layout& layout);
  BufferId bytes(const char* name, int64_t count);
  // Room for so many pairs of sums for each of so many channels.
  BufferId room_for_sums(int64_t channels, int32_t count);

  // The buffer itself if it has the layout, or else a copy that the pass makes.
  BufferId conform(PassId pass, BufferId id, const Layout& layout);
  // The same, and aligned to 16 bytes.
  BufferId align(PassId pass, BufferId id, const Layout& layout);
  void copy(PassId pass, const View& from, const View& to);

  // A new buffer for this node's share of the value's gradient, or kAbsent if it needs none.
  BufferId gradient(ValueId value, const Layout& layout);
  // For a parameter, with the layout that the caller wants.
  BufferId gradient(ValueId value);

  void add(PassId pass, Step step) { steps[pass].push_back(std::move(step)); }
  void add(PassId pass, const std::vector<Step>& more) {
    steps[pass].insert(steps[pass].end(), more.begin(), more.end());
  }
  void keep(const char* name, BufferId id);

  // The value's writer, if it writes with this layout and no other node reads the value.
  const Draft* own_writer(ValueId value, const Layout& layout) const;
  const Pending* pending_of(ValueId value, const Layout& layout) const;
  // For a node that reads the value with this layout.
  InputEdge edge_to(ValueId value, const Layout& layout) const;

  // Of cycles saved for other nodes. On a forced route, they outweigh any cost.
  double worth_of(double saved) const;
  // Less those that it saves other nodes, and without those of its copies. So the route does not
  // depend on the arguments' strides, which a checkpoint's recomputation may not have kept.
  double cycles() const;

  ValueId value;
  BufferId output, grad_output = kAbsent;
  BufferId unmasked = kAbsent;  // What the unmask pass works on.
  Decision decision;
  std::vector<Buffer> buffers;
  std::vector<Step> steps[kPasses];
  std::vector<std::pair<ValueId, BufferId>> gradients;  // A share may be `grad_output` itself.
  std::vector<std::pair<ValueId, Strand>> strands;  // Shares that are channels of `grad_output`.
  std::vector<std::pair<BufferId, BufferId>> copies;
  Buffers aligned;
  BufferId finished = kAbsent;  // An input that it writes, in place of the writer's step.
  bool gathers = false;         // It is a Concat.

  // What it offers the readers of its output.
  std::optional<Pending> pending;
  std::optional<PreActivation> pre_activation;
  std::optional<Shortcut> shortcut;
  std::optional<Expansion> expansion;
  std::optional<Projection> projection;
  std::optional<Leader> leader;
  std::optional<Pooling> pooling;
  std::optional<Winners> winners;
  std::optional<Remake> remake;
  std::optional<Reduction> reduction;
  std::optional<Join> output_join;
  std::optional<Gating> gating;

  // What it has taken on for the gradient of its input.
  struct {
    ValueId value = kAbsent;
    std::optional<Join> join;
    bool reduces = false, derives = false;  // As a Reduction, and as a PreActivation, ask.
    ProductPartials multiplied;             // As the Reduction's Product asks.
    Share subsampled;          // Its own share, before a step spreads it over all pixels.
    BufferId gates = kAbsent;  // That the writer's Gating must apply to its share.
  } input_work;
  double saved_cycles = 0;

 private:
  const Buffer& buffer(BufferId id) const;

  const Outline* outline_;
};

// A node's draft, or why it has none.
using Drafted = std::variant<Draft, const char*>;

Drafted draft_node(const Outline& outline, const Layer& layer);        // planner/choose.cpp
Drafted draft_node(const Outline& outline, const Pool& pool);          // planner/pool.cpp
Drafted draft_node(const Outline& outline, const Mean& mean);          // planner/mean.cpp
Drafted draft_node(const Outline& outline, const Excite& excite);      // planner/excite.cpp
Drafted draft_node(const Outline& outline, const Concat& concat);      // planner/concat.cpp
Drafted draft_node(const Outline& outline, const Upsample& upsample);  // planner/upsample.cpp

// planner/concat.cpp: has each Concat read through the slices, and the concatenations that only it
// shuffles. Those that nobody reads then are left with no pieces.
void merge_concats(Graph& graph);

// planner/pool.cpp: whether the pool would take an input that is pending behind a ReLU or ReLU6.
bool takes_pending(const Pool& pool);
// Or why the pool has no kernels.
std::variant<Windows, const char*> plan_windows(const Outline& outline, const Pool& pool);
// Of the pool's own kernel.
double pool_cycles(const Outline& outline, const Pool& pool);

Step copy_step(const View& from, const View& to, const DeviceFacts& device);
Step gather_step(Gather gather, const DeviceFacts& device);
// Finishes a Reduction's sums from so many partials for each channel.
Step merge_sums_step(BackwardOperands sums, BufferId partials, int32_t count);

}  // namespace fcb
