// The Gram route. conv/gram/params.h has its formulas.
#include "conv/dense/tiling.h"
#include "conv/gram/tiling.h"
#include "planner/dense_dgrad.h"
#include "planner/routes.h"

namespace fcb {
namespace {

struct AlgebraOperands {
  GramAlgebra algebra;
  BufferId weight, input_mean, input_unit, input_deviation, weighted_covariance;

  Buffers buffers() const {
    return {weight, input_mean, input_unit, input_deviation, weighted_covariance};
  }

  GramAlgebra at(const Frame& frame) const {
    GramAlgebra placed = algebra;
    placed.weight = frame.at(weight);
    placed.input_mean = frame.at<float>(input_mean);
    placed.input_unit = frame.at<float>(input_unit);
    placed.input_deviation = frame.at<float>(input_deviation);
    placed.weighted_covariance = frame.at<float>(weighted_covariance);
    return placed;
  }
};

class GramDraft : public LayerDraft {
 public:
  explicit GramDraft(const LayerSite& site)
      : LayerDraft(
            site, "dense",
            "1x1: the statistics of y follow from those of the input, so y is never written"),
        gram_(plan_gram(site.facts, site.device())),
        in_(gram_.algebra.in_channels),
        out_(gram_.algebra.out_channels),
        algebra_{gram_.algebra,
                 weight,
                 bytes("input_mean", in_ * sizeof(float)),
                 bytes("input_unit", in_ * sizeof(float)),
                 bytes("input_deviation", in_ * sizeof(float)),
                 bytes("weighted_covariance", out_ * in_ * sizeof(float))} {
    const LayerFacts& facts = site.facts;
    const bool activated = needs_grad() && facts.activation != Activation::kNone;
    const bool smooth = activated && !clamps(facts.activation);
    if (smooth ? facts.activates_residual() : activated && site.reader != Reader::kDepthwise) {
      const Patches& boxes = gram_.wgrad.conv.left;
      save_activation(smooth ? SavedActivation::kPreActivation : SavedActivation::kMask,
                      int64_t{boxes.pixel_boxes()} * boxes.channel_boxes() * kBoxMaskBytes);
    }
    const bool adds = facts.has_residual || smooth;
    fprop_ = plan_dense(describe_dense(facts),
                        {adds ? DenseWork::kWithAddend : DenseWork::kPlain, mask() != kAbsent},
                        device());
    add_forward();
    if (needs_grad()) add_backward();
  }

 private:
  // The kernel for X^T X then writes X, in place of the writer's last pass.
  std::optional<Pending> take_pending_input() {
    const Draft* const writer = own_writer(site.layer.input, layout(input));
    if (!writer || writer->output != input || !writer->pending) return std::nullopt;
    const Pending& pending = *writer->pending;
    if (!clamps(pending.norm.activation) || pending.may_have_gaps ||
        !gram_.covariance.conv.can_finish_input())
      return std::nullopt;
    finished = input, saved_cycles += pending.saved_cycles;
    return pending;
  }

  void add_forward() {
    const DenseWgrad wgrad = gram_.covariance.conv;
    const int32_t count = gram_.algebra.column_tiles();
    const BufferId partials = bytes("partials", wgrad.partial_bytes());
    const BufferId covariance = bytes("covariance", in_ * wgrad.pitch() * sizeof(float));
    const BufferId moments = room_for_moments(count);
    Step step{"covariance",
              gram_.covariance.cycles,
              {weight},
              algebra_.buffers() + Buffers{partials, covariance, moments}};
    const std::optional<Pending> pending = take_pending_input();
    if (pending) {
      step.reads = step.reads + pending->norm.buffers() + Buffers{pending->y};
      step.cycles += memory_cycles(site.facts.input_bytes(), device());
    }
    (pending ? step.writes : step.reads).push_back(input);
    step.action = [=, algebra = algebra_, input = input](const Frame& frame) {
      launch_covariance_product(frame.stream, algebra.at(frame), placed(frame, wgrad),
                                frame.at(input), frame.at(pending ? pending->y : kAbsent),
                                pending ? pending->norm.at(frame) : Normalization{},
                                frame.at<float>(partials));
      launch_gram_moments(frame.stream, algebra.at(frame), wgrad, frame.at<float>(partials),
                          frame.at<float>(covariance), frame.at<Moments>(moments));
    };
    step.tiles = {{"split_k", wgrad.split_k}, {"finishes", pending.has_value()}};
    step.direction = Direction::kEither;
    add(kForward, std::move(step));
    find_statistics(moments, count);
    if (saved_kind == SavedActivation::kPreActivation) {
      NormOperands linear = norm;
      linear.activation = Activation::kNone;
      add(kForward, dense_eval_step(*this, {fprop_.conv, kSecondConvolution * fprop_.cycles},
                                    linear, kAbsent, saved));
    }
    add_dense_output(*this, fprop_, mask());
  }

  BufferId mask() const { return saved_kind == SavedActivation::kMask ? saved : kAbsent; }

  // Writes g where there is no mask.
  void add_derivative(BackwardOperands backward, BufferId g) {
    if (saved_kind == SavedActivation::kPreActivation) {
      backward.grad_residual = g;
      return add(kBackward, {"gradient", 0, backward.reads(), {g}, [=](const Frame& frame) {
                               launch_gradient(frame.stream, backward.at(frame));
                             }});
    }
    const ConvOperands<DenseConv> conv{fprop_.conv, input, weight, g};
    add(kBackward, {"derivative",
                    kSecondConvolution * fprop_.cycles,
                    backward.reads() + Buffers{input, weight},
                    {g},
                    [=](const Frame& frame) {
                      launch_dense_derivative(frame.stream, conv.at(frame), backward.norm.at(frame),
                                              frame.at(backward.grad_output));
                    },
                    {},
                    {},
                    Direction::kEither});
  }

  BufferId room_for_product() { return bytes("partials", gram_.wgrad.conv.partial_bytes()); }

  // g^T X. With a mask, the gradient gets it on the way, and goes into `masked`.
  Step product(BufferId gradient, BufferId mask, BufferId masked, BufferId partials,
               BufferId right) const {
    return {"gram_product",
            gram_.wgrad.cycles,
            {gradient, right, mask},
            {masked, partials},
            [=, wgrad = gram_.wgrad.conv](const Frame& frame) {
              launch_dense_wgrad(frame.stream, placed(frame, wgrad), frame.at(gradient),
                                 frame.at(right), frame.at(mask), frame.at(masked),
                                 frame.at<float>(partials));
            },
            {},
            {},
            Direction::kEither};
  }

  // A gradient that comes masked is g already.
  void offer_mask(BufferId g, BufferId partials, const StepForPartials& finish,
                  const Pending* pending) {
    const LayerFacts& facts = site.facts;
    // A residual that is added afterwards needs the gradient as it came.
    if (facts.residual_after_activation) return;
    reduction = {memory_cycles(facts.output_bytes(), device()), mask(), facts.activation};
    reduction->instead = {product(grad_output, kAbsent, kAbsent, partials, input)};
    reduction->masked = g;
    const DenseWgrad& wgrad = gram_.wgrad.conv;
    if (!wgrad.right.is_matrix) return;
    const auto plain =
        plan_dense_wgrad(facts.dtype, wgrad.left, wgrad.right, LeftOperand::kPlain, device());
    reduction->product = {input, wgrad.right.channels, plain.cycles, finish};
    if (pending)
      reduction->product->factor = pending->y, reduction->product->pending = pending->norm;
  }

  // The reader finds the mask in the output, so backward need not convolve again for it.
  void leave_mask_to_reader(BufferId g) {
    reduction = {steps[kBackward].front().cycles, kAbsent, site.facts.activation};
    reduction->masked = g, saved_cycles += reduction->saved_cycles;
  }

  void offer_pre_activation(BufferId g) {
    const auto plain = plan_dense(describe_dense(site.facts), {DenseWork::kPlain}, device());
    const BufferId z = tensor("pre_activation", site.output());
    NormOperands linear = norm;
    linear.activation = Activation::kNone;
    pre_activation = {maskless_eval_steps(*this, plain, linear, z),
                      {norm.node, norm.activation},
                      fprop_.cycles + steps[kBackward].front().cycles,
                      g};
  }

  // From g^T X to the parameters' gradients.
  StepForPartials wgrad_step(const BackwardOperands& backward, BufferId g, BufferId coefficients) {
    const GradientOperands gradients = weight_gradient(0, false);
    return [=, algebra = algebra_,
            planned = gram_.wgrad.conv](const ProductPartials& partials) -> Step {
      DenseWgrad wgrad = planned;
      wgrad.split_k = partials.count;
      return {"gram_wgrad", 0, backward.reads() + algebra.buffers() + Buffers{partials.buffer, g},
              backward.writes() + Buffers{gradients.weight.buffer, coefficients},
              [=](const Frame& frame) {
                launch_gram_wgrad(frame.stream, algebra.at(frame), wgrad,
                                  frame.at<float>(partials.buffer), frame.at(g), backward.at(frame),
                                  gradients.weight.at(frame),
                                  frame.at<GramCoefficients>(coefficients));
              }};
    };
  }

  void add_backward() {
    BackwardOperands backward = start_backward(kAbsent);
    backward.corrections = kAbsent;
    const bool masks = mask() != kAbsent, wants_dgrad = site.facts.input_needs_grad;
    // g is the residual's gradient too. Where nothing else reads it, a masked one is not written.
    BufferId g = residual_gradient();
    if (site.facts.activation == Activation::kNone) {
      g = grad_output;
    } else if (g == kAbsent && (wants_dgrad || !masks)) {
      g = tensor("g", site.output());
    }
    if (g != grad_output && !masks) add_derivative(backward, g);
    if (is_remakable() && !masks)
      clamps(site.facts.activation) ? leave_mask_to_reader(g) : offer_pre_activation(g);
    const BufferId partials = room_for_product();
    add(kBackward, masks ? product(grad_output, mask(), g, partials, input)
                         : product(g, kAbsent, kAbsent, partials, input));
    const BufferId coefficients = bytes("coefficients", out_ * sizeof(GramCoefficients));
    const auto finish =
        wgrad_step(with_vector_gradients(backward), wants_dgrad ? g : kAbsent, coefficients);
    add(kBackward, finish({partials, gram_.wgrad.conv.split_k}));
    const Pending* const pending = wants_dgrad ? add_dgrad(g, coefficients) : nullptr;
    if (!masks) return;
    // Nobody reads this product, so any tensor of the input's size serves.
    add(kUnmask,
        product(unmasked, mask(), unmasked, room_for_product(), pending ? pending->y : input));
    offer_mask(g, partials, finish, pending);
  }

  // Returns the input's offer, if the dgrad takes it.
  const Pending* add_dgrad(BufferId g, BufferId coefficients) {
    const BufferId v_partials =
        bytes("v_partials", gram_.algebra.v_split_k * in_ * in_ * sizeof(float));
    const int64_t row_bytes = in_ * element_bytes(site.facts.dtype);
    const BufferId u = bytes("u", out_ * row_bytes), v = bytes("v", in_ * row_bytes);
    const BufferId correction = bytes("correction", in_ * sizeof(Statistics));
    const BufferId remainder = bytes("remainder", in_ * row_bytes);
    const BufferId has_remainder = bytes("has_remainder", sizeof(uint32_t));
    add(kBackward, {"gram_dgrad_weights",
                    gram_.dgrad_weights_cycles,
                    algebra_.buffers() + Buffers{coefficients},
                    {v_partials, u, v, correction, remainder, has_remainder},
                    [=, algebra = algebra_](const Frame& frame) {
                      launch_gram_dgrad_weights(
                          frame.stream, algebra.at(frame), frame.at<GramCoefficients>(coefficients),
                          frame.at<float>(v_partials),
                          {frame.at(u), frame.at(v), frame.at<Statistics>(correction),
                           frame.at(remainder), frame.at<uint32_t>(has_remainder)});
                    }});
    DenseDgrad dgrad(*this, gram_.dgrad);
    const Pending* pending = pending_of(site.layer.input, layout(input));
    if (pending && !dgrad.take_pending(*this, *pending)) pending = nullptr;
    if (pending) decision.kept.erase("input");
    dgrad.add_to(
        *this, {{{g, u}, {pending ? pending->y : input, v}}, correction, remainder, has_remainder});
    return pending;
  }

  // What the activation's derivative costs, in convolutions.
  static constexpr double kSecondConvolution = 1.2;

  const Gram gram_;
  const int64_t in_, out_;
  const AlgebraOperands algebra_;
  Choice<DenseConv> fprop_{};
};

}  // namespace

void offer_gram_route(const LayerSite& site, Offers& offers) {
  const LayerFacts& facts = site.facts;
  const char* const obstacle = dense_obstacle(facts);
  if (!offers.wants(Route::kGram, obstacle ? obstacle : gram_obstacle(facts))) return;
  // With so few pixels, W S would take more memory until backward than y.
  const bool keeps_too_much = facts.values_per_channel() < 4 * facts.shape.in_channels;
  offers.offer(Route::kGram, GramDraft(site), keeps_too_much ? kOnlyIfForced : 0);
}

}  // namespace fcb
