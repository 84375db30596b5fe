#include "conv/cudnn/convolution.h"

#include <algorithm>
#include <list>
#include <map>
#include <mutex>
#include <vector>

#include "common/capture.h"
#include "conv/cudnn/benchmark.h"
#include "conv/cudnn/engines.h"
#include "conv/cudnn/handle.h"

namespace fcb {
namespace {

// Both are PyTorch's defaults.
constexpr size_t kCachedPlans = 10'000, kTimedPlans = 10;

using SharedPlan = std::shared_ptr<const CudnnPlan>;
using Key = std::vector<int64_t>;

// The strides and the groups follow from the rest.
Key make_key(const Stream& stream, const CudnnConv& conv, const CudnnSettings& settings,
             bool timed) {
  Key key = {static_cast<int64_t>(stream.context),
             stream.device,
             static_cast<int64_t>(conv.pass),
             static_cast<int64_t>(conv.input.dtype),
             conv.channels_last,
             settings.deterministic,
             settings.allow_tf32 && conv.input.dtype == DType::kFloat32,
             timed};
  for (const Layout* tensor : {&conv.input, &conv.weight, &conv.output}) {
    key.insert(key.end(), tensor->shape.begin(), tensor->shape.end());
  }
  for (const Axis& axis : conv.axes) {
    key.insert(key.end(), {axis.stride, axis.dilation, axis.pad_before});
  }
  return key;
}

// Forgets the plan that was asked for least recently. Its lock is never held while a plan is built
// or timed: the Allocator takes Python's GIL, which a thread that waits for the lock may hold.
class PlanCache {
 public:
  SharedPlan find(const Key& key) {
    const std::lock_guard lock(mutex_);
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->plan;
  }

  // Returns the key's plan, which is another if another thread was first.
  SharedPlan insert(const Key& key, const SharedPlan& plan) {
    const std::lock_guard lock(mutex_);
    if (const auto found = index_.find(key); found != index_.end()) return found->second->plan;
    entries_.push_front({key, plan});
    index_.emplace(key, entries_.begin());
    if (entries_.size() > kCachedPlans) {
      index_.erase(entries_.back().key);
      entries_.pop_back();
    }
    return plan;
  }

 private:
  struct Entry {
    Key key;
    SharedPlan plan;
  };

  std::mutex mutex_;
  std::list<Entry> entries_;  // The most recent first.
  std::map<Key, std::list<Entry>::iterator> index_;
};

// Never destroyed: at exit cuDNN may be gone already.
PlanCache& plan_cache() {
  static auto* const cache = new PlanCache;
  return *cache;
}

// Before 9.3, cuDNN counts elements in 32 bits.
bool has_32_bit_indices(const CudnnConv& conv) {
  return std::max({conv.input.elements(), conv.weight.elements(), conv.output.elements()}) <=
         INT32_MAX;
}

}  // namespace

std::shared_ptr<const CudnnPlan> plan_cudnn(const Stream& stream, const CudnnConv& conv,
                                            const CudnnSettings& settings,
                                            const Allocator& allocate) {
  if (!settings.enabled || !has_32_bit_indices(conv) || !load_cudnn()) return nullptr;
  const ScopedCaptureMode relaxed(cudaStreamCaptureModeRelaxed);
  PlanCache& cache = plan_cache();

  // A timing's winner differs from run to run, and with it the rounding.
  if (settings.benchmark && !settings.deterministic) {
    const Key key = make_key(stream, conv, settings, /*timed=*/true);
    if (SharedPlan plan = cache.find(key)) return plan;
    if (!is_capturing(stream)) {
      const CudnnPlans plans = build_cudnn_plans(stream, conv, settings, kTimedPlans);
      if (plans.empty()) return nullptr;
      const SharedPlan fastest =
          plans.size() == 1 ? plans[0] : fastest_cudnn_plan(stream, conv, plans, allocate);
      if (fastest) return cache.insert(key, fastest);
    }
  }

  const Key key = make_key(stream, conv, settings, /*timed=*/false);
  if (SharedPlan plan = cache.find(key)) return plan;
  const CudnnPlans plans = build_cudnn_plans(stream, conv, settings, 1);
  return plans.empty() ? nullptr : cache.insert(key, plans[0]);
}

}  // namespace fcb
