#include "program/buffers.h"

namespace fcb {
namespace {

int64_t padded(const Program& program, int64_t bytes) {
  return round_up(bytes, kBufferAlignment) + (program.has_red_zones ? kBufferAlignment : 0);
}

struct Lifetime {
  BufferId buffer;
  int32_t first_step, last_step;
};

std::vector<Lifetime> scratch_lifetimes(const Program& program, const Pass& pass) {
  std::vector<Lifetime> lifetimes;
  std::vector<int32_t> index_of(program.buffers.size(), kAbsent);
  for (int32_t step = 0; step < static_cast<int32_t>(pass.steps.size()); ++step) {
    program.for_each_buffer(pass.steps[step], [&](BufferId id) {
      if (program.buffers[id].home != Home::kScratch) return;
      if (index_of[id] == kAbsent) {
        index_of[id] = lifetimes.size();
        lifetimes.push_back({id, step, step});
      }
      lifetimes[index_of[id]].last_step = step;
    });
  }
  return lifetimes;
}

// The largest buffers go first, each into the lowest gap that is free for all its life.
void pack_scratch(const Program& program, const Pass& pass, const std::vector<int64_t>& bytes,
                  Placement& placement) {
  using Span = std::pair<int64_t, int64_t>;
  std::vector<Lifetime> lifetimes = scratch_lifetimes(program, pass);
  std::stable_sort(lifetimes.begin(), lifetimes.end(), [&](const Lifetime& a, const Lifetime& b) {
    return bytes[a.buffer] > bytes[b.buffer];
  });
  std::vector<std::vector<Span>> taken_at(pass.steps.size());
  std::vector<Span> taken;
  for (const auto [id, first, last] : lifetimes) {
    const int64_t size = padded(program, bytes[id]);
    taken.clear();
    for (int32_t step = first; step <= last; ++step) {
      taken.insert(taken.end(), taken_at[step].begin(), taken_at[step].end());
    }
    std::sort(taken.begin(), taken.end());
    int64_t offset = program.has_red_zones ? placement.scratch_bytes : 0;
    for (const auto& [begin, end] : taken) {
      if (offset + size <= begin) break;
      offset = std::max(offset, end);
    }
    for (int32_t step = first; step <= last; ++step)
      taken_at[step].emplace_back(offset, offset + size);
    placement.places[id] = {Pass::kScratchBase, offset};
    placement.scratch_bytes = std::max(placement.scratch_bytes, offset + size);
  }
}

}  // namespace

void lay_out_saved(Program& program, int32_t arguments) {
  std::vector<bool> in_forward(program.buffers.size()), in_backward(program.buffers.size());
  for (const PassId pass : {kForward, kBackward, kUnmask}) {
    std::vector<bool>& touched = pass == kForward ? in_forward : in_backward;
    for (const Step& step : program.passes[pass].steps) {
      program.for_each_buffer(step, [&](BufferId id) { touched[id] = true; });
    }
  }
  for (const Decision& decision : program.decisions) {
    for (const auto& [name, id] : decision.kept) in_backward[program.locate(id).holder] = true;
  }
  for (BufferId id = 0; id < static_cast<BufferId>(program.buffers.size()); ++id) {
    Buffer& buffer = program.buffers[id];
    if (!in_backward[id]) continue;
    if (id < arguments) {
      program.saved_arguments.push_back(id);
    } else if (in_forward[id] && !buffer.is_made_again) {
      if (buffer.home == Home::kGiven) throw std::logic_error("backward must not read the output");
      buffer.home = Home::kSaved;
      buffer.offset = program.saved_bytes;
      program.saved_bytes += padded(program, buffer.layout.bytes());
    }
  }
}

std::vector<int64_t> own_bytes(const Program& program) {
  std::vector<int64_t> bytes;
  for (const Buffer& buffer : program.buffers) bytes.push_back(buffer.layout.bytes());
  return bytes;
}

Placement place_buffers(const Program& program, const Pass& pass,
                        const std::vector<int64_t>& bytes) {
  const BufferId count = program.buffers.size();
  Placement placement{std::vector<Place>(count)};
  pack_scratch(program, pass, bytes, placement);
  int32_t base = Pass::kFirstGivenBase;
  for (const BufferId id : pass.given) placement.places[id] = {base++, 0};
  for (BufferId id = 0; id < count; ++id) {
    const Buffer& buffer = program.buffers[id];
    Place& place = placement.places[id];
    if (buffer.home == Home::kSaved) place = {Pass::kSavedBase, buffer.offset};
    if (program.has_red_zones && place.base != kAbsent && place.base < Pass::kFirstGivenBase) {
      placement.red_zones.push_back({place.base, place.offset + bytes[id]});
    }
  }
  for (BufferId id = 0; id < count; ++id) {
    const auto [holder, offset, gap] = program.locate(id);
    const Place whole = placement.places[holder];
    placement.places[id] = {whole.base, whole.offset + offset, static_cast<int32_t>(gap)};
  }
  return placement;
}

}  // namespace fcb
