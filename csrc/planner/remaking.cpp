#include "planner/remaking.h"

#include <algorithm>
#include <set>

namespace fcb {
namespace {

constexpr double kShare = 1.0 / 60;  // Of the program's cycles.
constexpr int64_t kLeastBytes = 4 << 20;

class Remaker {
 public:
  Remaker(Program& program, double share)
      : program_(program), steps_(program.passes[kBackward].steps), uses_(program.buffers.size()) {
    // Without the copies, so that nothing depends on the arguments' strides.
    for (const PassId pass : {kForward, kBackward}) {
      for (const Step& step : program.passes[pass].steps) {
        if (!std::holds_alternative<Copies>(step.action)) cycles_ += share * step.cycles;
      }
    }
    for (const Step& step : steps_) {
      program.for_each_buffer(step, [&](BufferId id) { uses_[id] = Use::kSaved; });
    }
    for (const Step& step : program.passes[kForward].steps) note(step.reads, read_in_forward_);
  }

  bool is_saved(BufferId value) const { return uses_[value] == Use::kSaved; }

  // Forward writes it for backward alone, so making it there instead costs nothing.
  bool is_free(BufferId value) const { return !read_in_forward_.count(value); }

  // The value's readers move behind its writer's step, if that does not wait for them.
  void try_on_the_way(BufferId value, const Step& offered, int32_t node) {
    const auto first = first_reader(value);
    const auto own = std::find_if(first, steps_.end(), [&](const Step& step) {
      return has(step.writes, offered.writes.front());
    });
    if (own == steps_.end() || !affords(value, offered.cycles - own->cycles)) return;
    std::set<BufferId> read, written{value};  // By the steps that move.
    std::vector<bool> moves;
    for (auto step = first; step <= own; ++step) {
      const bool waits = meets(step->reads + step->writes, written) || meets(step->writes, read);
      if (waits) note(step->reads, read), note(step->writes, written);
      moves.push_back(waits);
    }
    if (moves.back()) return;
    cycles_ -= offered.cycles - own->cycles;
    *own = offered, own->node = node;
    std::vector<Step> ordered;
    for (const bool moved : {false, true}) {
      for (auto step = first; step <= own; ++step) {
        if (moves[step - first] == moved) ordered.push_back(std::move(*step));
      }
    }
    std::move(ordered.begin(), ordered.end(), first);
    take(value);
  }

  // It may read only what stays saved.
  void try_alone(BufferId value, const Step& offered, int32_t node) {
    const auto stays = [&](BufferId id) { return id == kAbsent || uses_[id] >= Use::kSaved; };
    if (!affords(value, offered.cycles) ||
        !std::all_of(offered.reads.begin(), offered.reads.end(), stays))
      return;
    cycles_ -= offered.cycles;
    Step& step = *steps_.insert(first_reader(value), offered);
    step.node = node, step.tiles = {{"remakes", true}};
    program_.for_each_buffer(offered, [&](BufferId id) { uses_[id] = Use::kSource; });
    take(value);
  }

 private:
  enum class Use { kNone, kRemade, kSaved, kSource };  // By backward.

  bool affords(BufferId value, double cycles) const { return is_free(value) || cycles <= cycles_; }

  bool has(const Buffers& ids, BufferId wanted) const { return meets(ids, {wanted}); }

  bool meets(const Buffers& ids, const std::set<BufferId>& others) const {
    return std::any_of(ids.begin(), ids.end(), [&](BufferId id) {
      return id != kAbsent && others.count(program_.resolve(id));
    });
  }

  void note(const Buffers& ids, std::set<BufferId>& into) const {
    for (const BufferId id : ids) {
      if (id != kAbsent) into.insert(program_.resolve(id));
    }
  }

  std::vector<Step>::iterator first_reader(BufferId value) {
    return std::find_if(steps_.begin(), steps_.end(),
                        [&](const Step& step) { return has(step.reads, value); });
  }

  void take(BufferId value) {
    uses_[value] = Use::kRemade, program_.buffers[value].is_made_again = true;
    for (Decision& decision : program_.decisions) {
      const auto input = decision.kept.find("input");
      if (input != decision.kept.end() && input->second == value) decision.kept.erase(input);
    }
  }

  Program& program_;
  std::vector<Step>& steps_;
  std::vector<Use> uses_;  // By BufferId.
  std::set<BufferId> read_in_forward_;
  double cycles_ = 0;  // Left to spend.
};

}  // namespace

void remake_values(Program& program, const std::vector<Draft>& drafts, bool takes_all) {
  const auto bytes = [&](int32_t node) {
    return program.buffers[drafts[node].output].layout.bytes();
  };
  Remaker remaker(program, takes_all ? 1e6 : kShare);
  const auto is_free = [&](int32_t node) { return remaker.is_free(drafts[node].output); };
  std::vector<int32_t> nodes;
  for (int32_t node = 0; node < static_cast<int32_t>(drafts.size()); ++node) {
    if (drafts[node].remake && (takes_all || is_free(node) || bytes(node) >= kLeastBytes))
      nodes.push_back(node);
  }
  const auto price = [&](int32_t node) {
    return is_free(node) ? 0 : drafts[node].remake->alone.cycles / bytes(node);
  };
  std::stable_sort(nodes.begin(), nodes.end(),
                   [&](int32_t a, int32_t b) { return price(a) < price(b); });
  for (const int32_t node : nodes) {
    const auto& [value, step] = std::tie(drafts[node].output, drafts[node].remake->on_the_way);
    if (step && remaker.is_saved(value)) remaker.try_on_the_way(value, *step, node);
  }
  for (const int32_t node : nodes) {
    const BufferId value = drafts[node].output;
    if (remaker.is_saved(value)) remaker.try_alone(value, drafts[node].remake->alone, node);
  }
}

}  // namespace fcb
