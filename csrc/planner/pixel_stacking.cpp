#include "planner/pixel_stacking.h"

#include "ops/block_diagonal.h"

namespace fcb {
namespace {

constexpr int kMostStack = 4, kMostChannels = 640;

std::optional<DenseConv> doubled(DenseConv conv) {
  conv.stack *= 2, conv.out_channels *= 2;
  if (conv.stack > kMostStack || conv.out_channels > kMostChannels) return std::nullopt;
  for (int i = 0; i < conv.term_count; ++i) {
    Patches& patches = conv.terms[i].patches;
    if (!patches.is_matrix || patches.pixels() % 2 != 0 || 2 * patches.channels > kMostChannels)
      return std::nullopt;
    patches = Patches::matrix(patches.pixels() / 2, 2 * patches.channels);
  }
  return conv;
}

}  // namespace

DenseConv stack_pixels(const LayerDraft& draft, const DenseConv& conv, const DenseWork& work) {
  // A weight of zero turns an infinity into a NaN in the neighbouring pixel. Batch statistics
  // spread it further anyway.
  if (!draft.site.facts.batch_statistics || draft.site.may_have_gaps || work.has_mask) return conv;
  constexpr double kLeastGain = 1.05;  // Below that, the estimates cannot tell.
  Choice<DenseConv> best{conv, plan_dense(conv, work, draft.device()).cycles};
  for (auto wider = doubled(conv); wider; wider = doubled(*wider)) {
    if (work.factor_channels &&
        !takes_factor(conv.dtype, wider->stack * work.factor_channels, draft.device()))
      break;
    const double cycles =
        kLeastGain * plan_dense(*wider, work, draft.device()).cycles + kSmallKernelCycles;
    if (cycles < best.cycles) best = {*wider, cycles};
  }
  return best.conv;
}

std::vector<Step> stack_weights(LayerDraft& draft, PassId pass, const DenseConv& conv,
                                std::initializer_list<BufferId*> weights) {
  if (conv.stack == 1) return {};
  BlockDiagonals diagonals{conv.stack};
  Buffers sources, targets;
  for (BufferId* const weight : weights) {
    if (*weight == kAbsent) continue;
    int32_t rows = conv.out_channels;
    int32_t columns = conv.terms[std::min(diagonals.count, conv.term_count - 1)].patches.channels;
    if (pass == kBackward) std::swap(rows, columns);
    const int32_t row_bytes = columns * element_bytes(conv.dtype);
    diagonals.matrices[diagonals.count++] = {nullptr, nullptr, rows / conv.stack,
                                             row_bytes / conv.stack / kVectorBytes};
    sources.push_back(*weight);
    targets.push_back(*weight = draft.bytes("stacked_weight", rows * row_bytes));
  }
  return {{"stack_weights", kSmallKernelCycles, sources, targets, [=](const Frame& frame) {
             BlockDiagonals placed = diagonals;
             for (int i = 0; i < placed.count; ++i) {
               placed.matrices[i].source = frame.at(sources[i]);
               placed.matrices[i].target = frame.at(targets[i]);
             }
             launch_block_diagonals(frame.stream, placed);
           }}};
}

}  // namespace fcb
