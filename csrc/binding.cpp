// The binary module: graph in, program out, run. It sees sizes and addresses, never torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "conv/thin/params.h"
#include "planner/planner.h"
#include "python/call.h"
#include "python/graph.h"
#include "python/lookups.h"
#include "python/signature.h"
#include "source_digest.h"  // setup.py writes it.

namespace py = pybind11;
using namespace pybind11::literals;

namespace fcb {
namespace {

using SharedProgram = std::shared_ptr<Program>;

// Which of a launch's tensors holds it, the bytes before it, and its dtype, shape and strides.
py::tuple describe(const Place& place, const Layout& layout) {
  return py::make_tuple(place.base, place.offset, kDTypeNames[static_cast<int>(layout.dtype)],
                        layout.shape, layout.strides);
}

class PythonHost : public Host {
 public:
  PythonHost(const Launcher& launcher, py::handle function, py::handle tensors)
      : places_(launcher.placement().places), function_(function), tensors_(tensors) {}

  void run(const char* name, const Axes& window, const std::vector<View>& views) const override {
    const py::gil_scoped_acquire gil;
    py::list axes, described;
    for (const Axis& axis : window)
      axes.append(py::make_tuple(axis.stride, axis.pad_before, axis.dilation));
    for (const View& view : views) described.append(describe(places_[view.buffer], view.layout));
    function_(name, axes, tensors_, described);
  }

  void exclusively(const std::function<void()>& work) const override {
    const py::gil_scoped_acquire gil;
    // No bytecode runs here, so no other thread gets the lock, and none can begin to wait.
    const py::dict frames = py::handle(PySys_GetObject("_current_frames"))();
    for (const auto& [thread, frame] : frames) {
      if (frame.attr("f_code").attr("co_name").cast<std::string>() == "synchronize") return;
    }
    work();
  }

 private:
  const std::vector<Place>& places_;
  const py::handle function_, tensors_;
};

// Returns None, or, having launched nothing, the index of a tensor that must be copied first.
std::optional<int32_t> run(Launcher& launcher, uint64_t stream, const py::list& tensors,
                           const py::tuple& scalars, py::handle host) {
  Call call = read_call(launcher, tensors, scalars);
  if (const auto unfit = launcher.find_unfit(call)) return unfit;
  const py::gil_scoped_release without_gil;  // A launch blocks while the stream is full.
  call.stream = enter_stream(launcher.program().device, stream);
  launcher.run(call, PythonHost(launcher, host, tensors));
  return std::nullopt;
}

// As `run`, but calls `around` for each step, with its index and a function that launches it.
std::optional<int32_t> run_stepwise(const Launcher& launcher, py::handle around, uint64_t stream,
                                    const py::list& tensors, const py::tuple& scalars,
                                    py::handle host) {
  Call call = read_call(launcher, tensors, scalars);
  if (const auto unfit = launcher.find_unfit(call)) return unfit;
  call.stream = enter_stream(launcher.program().device, stream);
  size_t index = 0;
  const py::cpp_function launch([&] {
    const py::gil_scoped_release without_gil;
    launcher.run_step(index, call, PythonHost(launcher, host, tensors));
  });
  for (; index < launcher.pass().steps.size(); ++index) around(index, launch);
  return std::nullopt;
}

// `allocate` takes a number of bytes, and returns a tensor or None.
std::unique_ptr<Launcher> make_launcher(SharedProgram program, int32_t pass, uint64_t handle,
                                        const std::array<bool, 4>& switches, py::handle allocate) {
  if (pass < 0 || pass >= kPasses) throw py::index_error("there is no such pass");
  const Allocator allocator = [&](int64_t bytes) -> std::shared_ptr<void> {
    const py::gil_scoped_acquire gil;
    py::object tensor = allocate(bytes);
    if (tensor.is_none()) return nullptr;
    void* const address = reinterpret_cast<void*>(read_address(tensor.ptr()));
    return {address, [owner = tensor.release()](void*) {
              const py::gil_scoped_acquire gil;
              owner.dec_ref();
            }};
  };
  const py::gil_scoped_release without_gil;
  const Stream stream = enter_stream(program->device, handle);
  const CudnnSettings settings{switches[0], switches[1], switches[2], switches[3]};
  return std::make_unique<Launcher>(std::move(program), PassId{pass}, stream, settings, allocator);
}

// A program, or the index of the first node that has no kernels, and the reason.
py::object make_program(py::handle graph, const DeviceFacts& device,
                        const std::optional<std::string>& route, bool has_red_zones,
                        bool allows_tf32, const std::string& family) {
  const auto forced = route ? std::optional(named<Route>(kRouteNames, *route)) : std::nullopt;
  auto planned = plan(read_graph(graph), {device, forced, allows_tf32, has_red_zones, family});
  if (const auto* const obstacle = std::get_if<Obstacle>(&planned)) {
    return py::make_tuple(obstacle->node, obstacle->reason);
  }
  return py::cast(std::make_shared<Program>(std::get<Program>(std::move(planned))));
}

// For each node, by name, where backward's tensors hold what it kept.
py::list describe_kept(const Program& program) {
  std::vector<Place> places(program.buffers.size());
  int32_t base = Pass::kFirstGivenBase;
  for (const ValueId id : program.saved_arguments) places[id] = {base++, 0};
  py::list nodes;
  for (const Decision& decision : program.decisions) {
    py::dict kept;
    for (const auto& [name, id] : decision.kept) {
      const auto [holder, offset, gap] = program.locate(id);
      const Buffer& whole = program.buffers[holder];
      Place place =
          whole.home == Home::kSaved ? Place{Pass::kSavedBase, whole.offset} : places[holder];
      Layout layout = program.buffers[id].layout;
      place.offset += offset;
      if (gap) layout.strides = Layout::dense(layout.dtype, whole.layout.shape, true).strides;
      kept[name.c_str()] = describe(place, layout);
    }
    nodes.append(kept);
  }
  return nodes;
}

py::list describe_saved(const Program& program) {
  py::list saved;
  for (const Buffer& buffer : program.buffers) {
    if (buffer.home == Home::kSaved)
      saved.append(py::make_tuple(buffer.name, buffer.layout.bytes()));
  }
  return saved;
}

// Each tensor that the unmask pass takes, by its node.
py::dict describe_masked(const Program& program) {
  py::dict masked;
  auto id = program.passes[kUnmask].given.begin() + program.saved_arguments.size();
  for (const int32_t node : program.masked_nodes) {
    masked[py::int_(node)] = describe({}, program.buffers[*id++].layout);
  }
  return masked;
}

bool calls_library(const Program& program) {
  for (const Pass& pass : program.passes) {
    for (const Step& step : pass.steps) {
      if (std::holds_alternative<LibraryConv>(step.action)) return true;
    }
  }
  return false;
}

// Without cuDNN's workspaces, which only a launcher knows.
int64_t scratch_bytes(const Program& program, uint32_t pass) {
  return place_buffers(program, program.passes[pass % kPasses], own_bytes(program)).scratch_bytes;
}

void bind_program(py::module_& module) {
  py::class_<Step>(module, "Step")
      .def_readonly("name", &Step::name)
      .def_readonly("node", &Step::node)
      .def_readonly("cycles", &Step::cycles)
      .def_readonly("tiles", &Step::tiles)
      .def_readonly("is_backwards", &Step::is_backwards);
  py::class_<Decision>(module, "Decision")
      .def_readonly("route", &Decision::route)
      .def_readonly("family", &Decision::family)
      .def_readonly("reason", &Decision::reason);
  py::class_<Program, SharedProgram>(module, "Program")
      .def_readonly("decisions", &Program::decisions)
      .def_readonly("saved_bytes", &Program::saved_bytes)
      .def_readonly("saved_arguments", &Program::saved_arguments)
      .def_readonly("gradients", &Program::gradients)
      .def_readonly("passed_gradients", &Program::passed_gradients)
      .def_property_readonly("masked", describe_masked)
      .def_property_readonly("cycles", &Program::cycles)
      .def_property_readonly("calls_library", calls_library)
      .def_property_readonly("kept", describe_kept)
      .def_property_readonly("saved", describe_saved)
      .def("steps", [](const Program& program,
                       uint32_t pass) { return program.passes[pass % kPasses].steps; })
      .def("scratch_bytes", scratch_bytes)
      .def("launcher", make_launcher);
  py::class_<Launcher>(module, "Launcher")
      .def_property_readonly("scratch_bytes",
                             [](const Launcher& of) { return of.placement().scratch_bytes; })
      .def_property_readonly("red_zones",
                             [](const Launcher& of) {
                               py::list zones;
                               for (const auto& [base, offset, gap] : of.placement().red_zones) {
                                 zones.append(py::make_tuple(base, offset));
                               }
                               return zones;
                             })
      .def("run", run)
      .def("run_stepwise", run_stepwise);
  module.def("plan", make_program);
  module.def("count_replays", [] {
    const ReplayCounts counts = count_replays();
    return py::dict("replays"_a = counts.replays, "captures"_a = counts.captures,
                    "moves"_a = counts.moves, "graphs"_a = counts.graphs);
  });
  module.attr("ROUTES") = kRouteNames;
  module.attr("DTYPES") = kDTypeNames;
  module.attr("THIN_CHANNELS") = ThinTiling::kMaxChannels;
  module.attr("BUFFER_ALIGNMENT") = kBufferAlignment;
}

}  // namespace
}  // namespace fcb

PYBIND11_MODULE(_C, module) {
  py::class_<fcb::DeviceFacts>(module, "DeviceFacts")
      .def(py::init<int32_t, int32_t, int32_t, bool, bool, int32_t, int32_t, double, bool>(),
           "index"_a, "multiprocessors"_a, "shared_bytes"_a, "wgmma"_a, "dependent_launch"_a,
           "architecture"_a, "l2_bytes"_a, "dram_bytes_per_cycle"_a, "fast_float64"_a)
      .def_readwrite("shared_bytes", &fcb::DeviceFacts::shared_bytes)
      .def_readwrite("wgmma", &fcb::DeviceFacts::wgmma)
      .def_readwrite("dependent_launch", &fcb::DeviceFacts::dependent_launch)
      .def_readonly("architecture", &fcb::DeviceFacts::architecture)
      .def_readonly("fast_float64", &fcb::DeviceFacts::fast_float64)
      .def_readonly("l2_bytes", &fcb::DeviceFacts::l2_bytes)
      .def_readonly("dram_bytes_per_cycle", &fcb::DeviceFacts::dram_bytes_per_cycle);
  fcb::bind_program(module);
  py::class_<fcb::Lookups>(module, "Lookups")
      .def(py::init<size_t, size_t, const fcb::Lookups::Rows&, fcb::Lookups::Results>())
      .def("run", &fcb::Lookups::run);
  module.def("signature", fcb::signature);
  module.def("inspect_device", fcb::inspect_device);
  module.def("describe_build", fcb::describe_build);
  module.attr("SOURCE_DIGEST") = FCB_SOURCE_DIGEST;
}
