#include "conv/cudnn/engines.h"

#include <algorithm>
#include <mutex>

#include "common/capture.h"
#include "conv/cudnn/handle.h"
#include "conv/cudnn/operation.h"

namespace fcb {
namespace {

using Descriptor = fe::ManagedOpaqueDescriptor;

Descriptor create(cudnnBackendDescriptorType_t type) {
  Descriptor descriptor = fe::make_shared_backend_pointer(type);
  check_cudnn(descriptor->get_status());
  return descriptor;
}

template <class Value>
void set(const Descriptor& descriptor, cudnnBackendAttributeName_t name,
         cudnnBackendAttributeType_t type, Value value) {
  check_cudnn(
      fe::detail::set_attribute(descriptor->get_backend_descriptor(), name, type, 1, &value));
}

// Returns how many values it wrote.
int64_t get(const Descriptor& descriptor, cudnnBackendAttributeName_t name,
            cudnnBackendAttributeType_t type, void* values, int64_t capacity = 1) {
  int64_t count = 0;
  check_cudnn(fe::detail::get_attribute(descriptor->get_backend_descriptor(), name, type, capacity,
                                        &count, values));
  return std::min(count, capacity);
}

class EnginePlan final : public CudnnPlan {
 public:
  EnginePlan(cudnnHandle_t handle, Descriptor config)
      : config_(std::move(config)), plan_(create(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)) {
    // cuDNN plans without a handle from 9.8 on. The frontend's builder never passes one.
    if (fe::detail::get_backend_version() < 90800) {
      set(plan_, CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle);
    }
    set(plan_, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, CUDNN_TYPE_BACKEND_DESCRIPTOR,
        config_->get_backend_descriptor());
    check_cudnn(fe::detail::finalize(plan_->get_backend_descriptor()));
    get(plan_, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, &workspace_bytes_);
  }

  ~EnginePlan() override {
    const ScopedCaptureMode relaxed(cudaStreamCaptureModeRelaxed);
    plan_.reset();
  }

  int64_t workspace_bytes() const override { return workspace_bytes_; }

  bool launch(const Stream& stream, void* input, void* weight, void* output,
              void* workspace) const override try {
    const ScopedCaptureMode relaxed(cudaStreamCaptureModeRelaxed);
    const cudnnHandle_t handle = cudnn_handle(stream);
    int64_t ids[] = {kInputId, kWeightId, kOutputId};
    void* addresses[] = {input, weight, output};
    const fe::VariantPack arguments = fe::VariantPackBuilder()
                                          .setUids(3, ids)
                                          .setDataPointers(3, addresses)
                                          .setWorkspacePointer(workspace)
                                          .build();
    const std::lock_guard lock(mutex_);
    return fe::detail::execute(handle, plan_->get_backend_descriptor(), arguments.get_raw_desc()) ==
           CUDNN_STATUS_SUCCESS;
  } catch (const std::exception&) {
    return false;
  }

 private:
  Descriptor config_, plan_;
  int64_t workspace_bytes_ = 0;
  mutable std::mutex mutex_;  // cuDNN's plans are not safe to launch from two threads at once.
};

// The engines that PyTorch lists as faulty, and keeps its own convolutions from.
bool is_faulty(int64_t engine, const CudnnConv& conv, int device) {
  const size_t version = fe::detail::get_backend_version();
  const bool fprop = conv.pass == ConvPass::kFprop;
  if (engine == 5) return fprop && version >= 92301 && version < 92400;
  if (engine == 23 && is_3d(conv)) {
    return fprop ? version >= 90800 && version < 91500 : conv.pass == ConvPass::kDgrad;
  }
  if (engine == (fprop ? 58 : 63) && version >= 92300) {
    int major = 0;
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
    return major == 12;
  }
  return false;
}

bool is_allowed(const Descriptor& config, const CudnnConv& conv, const CudnnSettings& settings,
                int device) {
  const Descriptor engine = create(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  cudnnBackendDescriptor_t to_fill = engine->get_backend_descriptor();
  get(config, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, &to_fill);

  std::vector<cudnnBackendBehaviorNote_t> behavior(CUDNN_BEHAVIOR_NOTE_TYPE_COUNT);
  behavior.resize(get(engine, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE,
                      behavior.data(), behavior.size()));
  for (const auto note : behavior) {
    if (note == CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) return false;
  }

  std::vector<cudnnBackendNumericalNote_t> numerics(CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  numerics.resize(get(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                      numerics.data(), numerics.size()));
  const bool full_float32 = conv.input.dtype == DType::kFloat32 && !settings.allow_tf32;
  for (const auto note : numerics) {
    if (note == CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS) return false;
    if (note == CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC && settings.deterministic) return false;
    if (note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE && full_float32) return false;
  }

  int64_t index = -1;
  get(engine, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, &index);
  return !is_faulty(index, conv, device);
}

// Engines with their tuning knobs set, the most promising first.
std::vector<Descriptor> suggest_configs(fe::OperationGraph& operation,
                                        cudnnBackendHeurMode_t mode) try {
  fe::EngineHeuristics heuristic =
      fe::EngineHeuristicsBuilder_v8().setOperationGraph(operation).setHeurMode(mode).build();
  const int64_t count = heuristic.getEngineConfigCount();
  if (count <= 0) return {};
  return heuristic.getEngineConfig(count);
} catch (const fe::cudnnException&) {
  return {};
}

// Room for a transposed, padded copy of each tensor and for split-k's partial sums, but not for
// the gigabytes that an FFT may ask for.
int64_t modest_workspace_bytes(const CudnnConv& conv) {
  return 2 * (conv.input.bytes() + conv.weight.bytes() + conv.output.bytes()) + (128 << 20);
}

}  // namespace

CudnnPlans build_cudnn_plans(const Stream& stream, const CudnnConv& conv,
                             const CudnnSettings& settings, size_t count) try {
  const cudnnHandle_t handle = cudnn_handle(stream);
  fe::OperationGraph operation = describe_operation(handle, conv);
  CudnnPlans plans;
  std::shared_ptr<const CudnnPlan> last_resort;  // The least of those with too large a workspace.
  for (const auto mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    for (const Descriptor& config : suggest_configs(operation, mode)) {
      std::shared_ptr<const CudnnPlan> plan;
      try {
        if (!is_allowed(config, conv, settings, stream.device)) continue;
        plan = std::make_shared<EnginePlan>(handle, config);
      } catch (const fe::cudnnException&) {
        continue;  // The heuristic also suggests engines that cannot run the convolution.
      }
      if (plan->workspace_bytes() <= modest_workspace_bytes(conv)) {
        plans.push_back(plan);
        if (plans.size() == count) break;
      } else if (!last_resort || plan->workspace_bytes() < last_resort->workspace_bytes()) {
        last_resort = plan;
      }
    }
    if (!plans.empty()) return plans;
  }
  if (last_resort) plans.push_back(last_resort);
  return plans;
} catch (const std::exception&) {
  return {};
}

}  // namespace fcb
