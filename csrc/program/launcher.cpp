#include "program/launcher.h"

#include <cstring>

#include "ops/convert.h"
#include "ops/gather.h"

namespace fcb {
namespace {

// What a step costs the host, in cycles of the GPU's clock: about 4 and 16 microseconds.
constexpr double kLaunchCycles = 7000, kLibraryCallCycles = 28000;

// A replay costs the host as much as a few launches, and its first kernel cannot overlap the one
// before. So it is for many launches, which the GPU could finish about as fast as they come.
bool pays_to_replay(const Step* begin, const Step* end) {
  double host = 0, device = 0;
  for (const Step* step = begin; step != end; ++step) {
    host += std::holds_alternative<LibraryConv>(step->action) ? kLibraryCallCycles : kLaunchCycles;
    device += step->cycles;
  }
  return host >= 4 * kLaunchCycles && device < 8 * host;
}

void launch_copies(const Frame& frame, const Copies& copies) {
  std::vector<Conversion> conversions;
  conversions.reserve(copies.size());
  for (const auto& [from, to] : copies) {
    conversions.push_back({from.layout, to.layout, frame.at(from.buffer), frame.at(to.buffer)});
  }
  launch_conversions(frame.stream, conversions);
}

// A row is a pixel, or in NCHW a sample, whose channels are then runs of columns.
void launch_gather(const Frame& frame, const Gather& gather) {
  const Layout& target = gather.target.layout;
  const int64_t pixels = target.elements() / target.shape[1];
  const int32_t run = gather.channels_last ? 1 : pixels / target.shape[0];
  const auto pitch = [&](const View& view) -> int32_t {
    return view.layout.shape[1] * run + frame.gap(view.buffer);
  };
  Gathering params{target.dtype, frame.at(gather.target.buffer)};
  params.rows = pixels / run, params.pitch = pitch(gather.target),
  params.end = target.shape[1] * run;
  for (const auto& [source, strand, is_in_place] : gather.terms) {
    Gathering::Term& term = params.terms[params.term_count++];
    term.source = is_in_place ? nullptr : frame.at(source.buffer), term.pitch = pitch(source);
    term.source_first = strand.source_first * run, term.source_step = strand.source_step;
    term.first = strand.first * run, term.step = Divisor(strand.step),
    term.count = strand.count * run;
    if (is_in_place && term.first == params.begin) params.begin += term.count;
  }
  for (int i = params.term_count - 1; i >= 0; --i) {
    const Gathering::Term& term = params.terms[i];
    if (!term.source && term.first + term.count == params.end) params.end = term.first;
  }
  launch_gather(frame.stream, params);
}

}  // namespace

Launcher::Launcher(std::shared_ptr<const Program> program, PassId pass, const Stream& stream,
                   const CudnnSettings& settings, const Allocator& allocate)
    : program_(std::move(program)), pass_(program_->passes[pass]) {
  std::vector<int64_t> bytes = own_bytes(*program_);
  for (const Step& step : pass_.steps) {
    const auto* const library = std::get_if<LibraryConv>(&step.action);
    engines_.push_back(library ? plan_cudnn(stream, library->conv, settings, allocate) : nullptr);
    if (engines_.back()) bytes[library->workspace] = engines_.back()->workspace_bytes();
  }
  placement_ = place_buffers(*program_, pass_, bytes);
  choose_ranges();
}

void Launcher::choose_ranges() {
  const int32_t count = pass_.steps.size();
  bool needs_host = false;
  int32_t start = 0, inner_begin = 0, inner_end = 0;
  for (int32_t index = 0; index < count; ++index) {
    const Step& step = pass_.steps[index];
    bool stays_out = std::holds_alternative<AllReduce>(step.action) ||
                     (std::holds_alternative<LibraryConv>(step.action) && !engines_[index]);
    needs_host |= stays_out;
    program_->for_each_buffer(step, [&](BufferId id) {
      const Buffer& buffer = program_->buffers[id];
      stays_out |= buffer.home == Home::kGiven && !buffer.is_parameter;
    });
    if (stays_out) start = index + 1;
    if (index + 1 - start > inner_end - inner_begin) inner_begin = start, inner_end = index + 1;
  }
  if (!needs_host) set_range(whole_, 0, count);
  set_range(inner_, inner_begin, inner_end);
}

void Launcher::set_range(Range& range, int32_t begin, int32_t end) const {
  if (!pays_to_replay(pass_.steps.data() + begin, pass_.steps.data() + end)) return;
  range.begin = begin, range.end = end;
  std::vector<bool> is_used(Pass::kFirstGivenBase + pass_.given.size());
  for (int32_t index = begin; index < end; ++index) {
    program_->for_each_buffer(pass_.steps[index], [&](BufferId id) {
      const int32_t base = placement_.places[id].base;
      if (!is_used[base]) range.bases.push_back(base);
      is_used[base] = true;
    });
  }
}

std::optional<int32_t> Launcher::find_unfit(const Call& call) const {
  int32_t base = Pass::kSavedBase;
  const auto is_unfit = [&](bool needs_alignment) {
    return !call.bases[base] || (needs_alignment && call.bases[base] % kVectorBytes != 0);
  };
  if (program_->saved_bytes && is_unfit(true)) return base;
  for (const BufferId id : pass_.given) {
    ++base;
    if (is_unfit(program_->buffers[id].needs_alignment)) return base;
  }
  return std::nullopt;
}

void Launcher::run(const Call& call, const Host& host) {
  if (replay(whole_, call, host)) return;
  launch(0, inner_.begin, call.stream, call, &host);
  const int32_t done = replay(inner_, call, host) ? inner_.end : inner_.begin;
  launch(done, pass_.steps.size(), call.stream, call, &host);
}

bool Launcher::replay(Range& range, const Call& call, const Host& host) {
  if (range.begin == range.end) return false;
  const size_t scalar_bytes = call.scalars.size() * sizeof(Scalars);
  ReplayCache::Key key(range.bases.size() + ceil_div(scalar_bytes, sizeof(uint64_t)));
  uint64_t* next = key.data();
  for (const int32_t base : range.bases) *next++ = call.bases[base];
  std::memcpy(next, call.scalars.data(), scalar_bytes);

  ReplayCache::Outcome outcome = range.cache.replay(call.stream, key);
  const bool moves = outcome == ReplayCache::Outcome::kWorthMoving;
  if (moves || outcome == ReplayCache::Outcome::kWorthCapturing) {
    host.exclusively([&] {
      range.cache.capture(call.stream, key, moves, [&](const Stream& stream) {
        return launch(range.begin, range.end, stream, call, nullptr);
      });
    });
    outcome = range.cache.replay(call.stream, key);
  }
  return outcome == ReplayCache::Outcome::kReplayed;
}

bool Launcher::launch(int32_t begin, int32_t end, const Stream& stream, const Call& call,
                      const Host* host) const {
  for (int32_t index = begin; index < end; ++index) {
    const Step& step = pass_.steps[index];
    const Frame frame(stream, call.scalars.data(), placement_.places.data(), call.bases.data(),
                      step, program_->has_red_zones);
    if (const auto* const kernels = std::get_if<Launch>(&step.action)) {
      (*kernels)(frame);
    } else if (const auto* const copies = std::get_if<Copies>(&step.action)) {
      launch_copies(frame, *copies);
    } else if (const auto* const gather = std::get_if<Gather>(&step.action)) {
      launch_gather(frame, *gather);
    } else if (const auto* const library = std::get_if<LibraryConv>(&step.action)) {
      const auto& [conv, input, weight, output, workspace] = *library;
      if (engines_[index] && engines_[index]->launch(stream, frame.at(input), frame.at(weight),
                                                     frame.at(output), frame.at(workspace))) {
        continue;
      }
      if (!host) return false;
      host->run(step.name, conv.axes,
                {{input, conv.input}, {weight, conv.weight}, {output, conv.output}});
    } else {
      if (!host) return false;
      host->run(step.name, {}, {std::get<AllReduce>(step.action).view});
    }
  }
  return true;
}

}  // namespace fcb
