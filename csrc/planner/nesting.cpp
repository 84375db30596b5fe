#include "planner/nesting.h"

#include <algorithm>

#include "planner/draft.h"

namespace fcb {
namespace {

class Nester {
 public:
  explicit Nester(Program& program) : program_(program), uses_(program.buffers.size()) {
    int64_t time = 0;
    for (const PassId pass : {kForward, kBackward, kUnmask}) {
      for (const Step& step : program.passes[pass].steps) note(step, pass, time++);
    }
    for (const Decision& decision : program.decisions) {
      for (const auto& [name, id] : decision.kept) uses_[id].last_pass = kUnmask;
    }
  }

  void run() {
    int64_t time = 0;
    for (const PassId pass : {kForward, kBackward}) {
      std::vector<Step> kept;
      for (Step& step : program_.passes[pass].steps) {
        pass_ = pass, time_ = time++;
        if (is_needed(step)) kept.push_back(std::move(step));
      }
      program_.passes[pass].steps = std::move(kept);
    }
  }

 private:
  struct Use {
    bool allows_gap = true;
    int64_t last_write = -1;      // Counted in steps, through all passes.
    PassId last_pass = kForward;  // Its parts count too.
  };

  void note(const Step& step, PassId pass, int64_t time) {
    for (const Buffers* ids : {&step.reads, &step.writes}) {
      for (const BufferId id : *ids) {
        if (id == kAbsent) continue;
        Use& use = uses_[program_.resolve(id)];
        use.allows_gap &= std::count(step.gapped.begin(), step.gapped.end(), id) > 0;
        use.last_pass = pass;
        if (ids == &step.writes) use.last_write = time;
      }
    }
  }

  bool is_needed(Step& step) {
    auto* const gather = std::get_if<Gather>(&step.action);
    if (!gather || !gather->channels_last) return true;
    const View& target = gather->target;
    if (const Gather::Term& only = gather->terms.front(); gather->terms.size() == 1) {
      if (nest(target, only.source, only.strand.reversed(), /*may_save=*/true)) return false;
    }
    int64_t left = target.layout.shape[1];
    for (Gather::Term& term : gather->terms) {
      const auto overlaps = [&](const Gather::Term& other) {
        return other.strand.first <= term.strand.last() && term.strand.first <= other.strand.last();
      };
      term.is_in_place = std::count_if(gather->terms.begin(), gather->terms.end(), overlaps) == 1 &&
                         nest(term.source, target, term.strand, /*may_save=*/false);
      if (term.is_in_place) left -= term.strand.count;
    }
    const int32_t node = step.node;
    step = gather_step(*gather, program_.device), step.node = node;
    return left > 0;
  }

  // The strand goes from the part to the whole. If backward reads the part, the whole is saved.
  // That is what PyTorch does with a slice, but a concatenation must be saved for its own sake.
  bool nest(const View& part, const View& whole, const Strand& strand, bool may_save) {
    const int64_t lanes = part.layout.lanes();
    if (strand.step * strand.source_step > 1 || strand.count != part.layout.shape[1] ||
        (strand.first | strand.count | whole.layout.shape[1]) % lanes != 0) {
      return false;
    }
    const BufferId part_id = program_.resolve(part.buffer),
                   whole_id = program_.resolve(whole.buffer);
    const BufferId holder = program_.locate(whole_id).holder;
    Buffer &inner = program_.buffers[part_id], &outer = program_.buffers[holder];
    const Use& use = uses_[part_id];
    if (inner.home != Home::kScratch || inner.part_of != kAbsent || !use.allows_gap ||
        inner.is_made_again || outer.is_made_again ||
        std::max(use.last_write, uses_[whole_id].last_write) > time_) {
      return false;
    }
    if (use.last_pass > pass_ &&
        (outer.home == Home::kGiven || !(may_save || uses_[holder].last_pass > pass_))) {
      return false;
    }
    inner.part_of = whole_id, inner.first_channel = strand.first;
    uses_[holder].last_pass = std::max(uses_[holder].last_pass, use.last_pass);
    return true;
  }

  Program& program_;
  std::vector<Use> uses_;  // By BufferId.
  PassId pass_ = kForward;
  int64_t time_ = 0;
};

}  // namespace

void nest_buffers(Program& program) { Nester(program).run(); }

}  // namespace fcb
