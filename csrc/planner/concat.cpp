// The route of a concatenation, a slice or a shuffle: one gather, unless nesting makes it needless.
#include <algorithm>
#include <utility>

#include "ops/gather.h"
#include "planner/draft.h"

namespace fcb {
namespace {

using Pieces = std::vector<Concat::Piece>;

void append(Pieces& pieces, const Concat::Piece& piece) {
  const bool continues = !pieces.empty() && pieces.back().value == piece.value &&
                         pieces.back().first + pieces.back().channels == piece.first;
  if (continues) {
    pieces.back().channels += piece.channels;
  } else {
    pieces.push_back(piece);
  }
}

// Channel j of group i, among those of the pieces, becomes channel j * groups + i.
std::vector<std::pair<ValueId, Strand>> strands_of(const Concat& concat, int64_t channels) {
  const int64_t size = channels / concat.groups;
  std::vector<std::pair<ValueId, Strand>> strands;
  int64_t next = 0;
  for (const auto& [value, first, count] : concat.pieces) {
    for (int64_t done = 0; done < count;) {
      const int64_t group = next / size, index = next % size,
                    run = std::min(count - done, size - index);
      strands.push_back(
          {value, {first + done, 1, index * concat.groups + group, concat.groups, run}});
      done += run, next += run;
    }
  }
  return strands;
}

}  // namespace

void merge_concats(Graph& graph) {
  std::vector<Concat*> writers(graph.values.size());
  std::vector<int32_t> reads(graph.values.size());
  for (const Node& node : graph.nodes) {
    for (const ValueId id : images_of(node)) ++reads[id];
  }
  for (Node& node : graph.nodes) {
    Concat* const concat = std::get_if<Concat>(&node);
    if (!concat) continue;
    Pieces merged;
    for (const Concat::Piece& piece : concat->pieces) {
      Concat* const writer = writers[piece.value];
      const Layout& read = graph.values[piece.value].layout;
      const bool is_whole = piece.channels == read.shape[1];
      if (!writer || writer->groups > 1 ||
          read.dtype != graph.values[concat->output].layout.dtype ||
          !(writer->pieces.size() == 1 ||
            (is_whole && concat->groups > 1 && reads[piece.value] == 1))) {
        append(merged, piece);
        continue;
      }
      for (const auto& [value, first, channels] : writer->pieces) {
        append(merged, {value, first + piece.first, is_whole ? channels : piece.channels});
      }
      if (--reads[piece.value] == 0) writer->pieces.clear();
    }
    concat->pieces = std::move(merged), writers[concat->output] = concat;
  }
}

Drafted draft_node(const Outline& outline, const Concat& concat) {
  const Layout& given = outline.graph.values[concat.output].layout;
  const bool channels_last = concat.channels_last || concat.groups > 1;
  const bool pads =
      channels_last && given.dtype != DType::kFloat32 && concat.output != outline.graph.output();
  const Layout target =
      pads ? given.padded() : Layout::dense(given.dtype, given.shape, channels_last);
  const auto strands = strands_of(concat, given.shape[1]);
  if (strands.size() > Gathering::kMaxTerms) return "there are too many pieces or groups";
  if (target.elements() >= kIndexLimit * (channels_last ? 2 : 1)) return "the image is too large";

  Draft draft(outline, concat.output, target);
  draft.gathers = true;
  draft.decision.route = concat.groups > 1          ? "shuffle"
                         : concat.pieces.size() > 1 ? "concat"
                                                    : "slice";
  Gather gather{{draft.output, target}, channels_last};
  View source{};
  ValueId taken = kAbsent;
  for (const auto& [value, strand] : strands) {
    if (std::exchange(taken, value) != value) {
      source.layout =
          Layout::dense(target.dtype, outline.graph.values[value].layout.shape, channels_last);
      source.buffer = draft.align(kForward, draft.buffer_of(value), source.layout);
    }
    if (source.layout.elements() >= kIndexLimit * (channels_last ? 2 : 1))
      return "the image is too large";
    gather.terms.push_back({source, strand});
    if (draft.needs_grad(value)) draft.strands.emplace_back(value, strand.reversed());
  }
  if (!strands.empty()) draft.add(kForward, gather_step(std::move(gather), draft.device()));
  return draft;
}

}  // namespace fcb
