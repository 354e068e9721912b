// The device "strict": it lives in host memory, refuses what CUDA refuses, and reports what would
// make the host wait. Each operator runs its CPU kernel. tests/support/strict.py starts it.
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <memory>
#include <set>
#include <string>

#include "aliases.h"

namespace strict {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;
using Names = std::set<std::string>;

bool has_float64 = true;
bool is_like_cuda = false;
void (*report)(const char* kind, const char* op, int64_t bytes) = nullptr;

// On CUDA these read a size or an answer back.
const Names kWaiting{"aten::_local_scalar_dense",
                     "aten::_unique",
                     "aten::_unique2",
                     "aten::bincount",
                     "aten::equal",
                     "aten::masked_select",
                     "aten::nonzero",
                     "aten::unique_dim",
                     "aten::unique_consecutive",
                     "aten::repeat_interleave"};
// Their second argument is a list of indices, which may be on the host.
const Names kIndexing{"aten::index", "aten::_index_put_impl_"};
// Most others read a 0-d tensor from the host.
const Names kWithoutHostScalars{"aten::cat", "aten::stack", "aten::_stack", "torchclose::_profile"};

template <class Change>
c10::IValue with_tensors_changed(const c10::IValue& value, const Change& change) {
  if (value.isTensor()) {
    return value.toTensor().defined() ? c10::IValue(change(value.toTensor())) : value;
  }
  if (!value.isTensorList() && !value.isOptionalTensorList()) {
    return value;
  }
  c10::impl::GenericList changed(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) {
    changed.push_back(with_tensors_changed(item, change));
  }
  return changed;
}

std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  std::vector<at::Tensor> found;
  with_tensors_changed(value, [&](const at::Tensor& x) { return found.emplace_back(x); });
  return found;
}

c10::Device device_of(Arguments arguments) {
  for (const c10::IValue& value : arguments) {
    if (value.isDevice() && value.toDevice().type() == kType) {
      return with_index(value.toDevice().index());
    }
    for (const at::Tensor& tensor : tensors_in(value)) {
      if (tensor.device().type() == kType) {
        return tensor.device();
      }
    }
  }
  return with_index(-1);
}

void check_devices(const c10::FunctionSchema& schema, Arguments arguments, c10::Device device) {
  const bool indexes = kIndexing.contains(schema.name());
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& formal = schema.arguments()[i];
    const bool is_written = formal.alias_info() != nullptr && formal.alias_info()->isWrite();
    const bool takes_scalar =
        !is_written && !(indexes && i == 0) && !kWithoutHostScalars.contains(schema.name());
    for (const at::Tensor& tensor : tensors_in(arguments[i])) {
      const bool may_be_on_host = (indexes && i == 1) || (takes_scalar && tensor.dim() == 0);
      TORCH_CHECK(tensor.device() == device || (tensor.is_cpu() && may_be_on_host),
                  "Expected all tensors to be on the same device, but found at least two devices, ",
                  device, " and ", tensor.device(), "! (argument ", formal.name(), " of ",
                  schema.name(), ")");
    }
    TORCH_CHECK(!arguments[i].isStorage() || arguments[i].toStorage().device() == device,
                "Attempted to set the storage of a tensor on ", device, " to one elsewhere");
    TORCH_CHECK(!arguments[i].isGenerator() || arguments[i].toGenerator().device().type() == kType,
                "Expected a 'strict' device type for generator but found 'cpu'");
  }
}

void report_traffic(const std::string& name, Arguments arguments) {
  bool waits = kWaiting.contains(name);
  if (kIndexing.contains(name)) {
    for (const at::Tensor& index : tensors_in(arguments[1])) {
      waits = waits || (index.scalar_type() == at::kBool && !index.is_cpu());
    }
  }
  if (waits) {
    report("to_host", name.c_str(), sizeof(int64_t));
  }
  if (name == "aten::copy_") {
    const at::Tensor& to = arguments[0].toTensor();
    if (to.is_cpu() != arguments[1].toTensor().is_cpu() && to.numel() > 0) {
      const char* to_device = arguments[2].toBool() ? "to_device" : "to_device_blocking";
      report(to.is_cpu() ? "to_host" : to_device, name.c_str(), to.numel() * to.element_size());
    }
  }
}

// CPU kernels draw from the host's generator, which meanwhile holds the state of the device's.
class LentGenerator {
 public:
  explicit LentGenerator(at::Generator generator) : generator_(std::move(generator)) { swap(); }
  LentGenerator(const LentGenerator&) = delete;
  LentGenerator& operator=(const LentGenerator&) = delete;
  ~LentGenerator() { swap(); }

 private:
  void swap() {
    at::Generator of_host = at::detail::getDefaultCPUGenerator();
    const at::Tensor state = of_host.get_state();
    of_host.set_state(generator_.get_state());
    generator_.set_state(state);
  }

  at::Generator generator_;
};

// As cuDNN does by default, a convolution keeps 10 bits of each float32 factor's fraction.
void round_factors_to_tf32(const std::string& name, c10::IValue* arguments) {
  const int factors = name == "aten::convolution" ? 2 : 3 * (name == "aten::convolution_backward");
  if (factors == 0 || !is_like_cuda || !at::globalContext().allowTF32CuDNN(at::Float32Op::CONV)) {
    return;
  }
  constexpr int kLastKept = 1 << 13;
  for (int i = 0; i < factors && arguments[i].toTensor().scalar_type() == at::kFloat; ++i) {
    const at::Tensor bits = arguments[i].toTensor().resolve_neg().view(at::kInt);
    arguments[i] = bits.add(kLastKept / 2).bitwise_and(-kLastKept).view(at::kFloat);
  }
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const size_t first = stack->size() - schema.arguments().size();
  const Arguments arguments = Arguments(*stack).slice(first);
  const c10::Device device = device_of(arguments);
  if (schema.name() != "aten::copy_") {
    check_devices(schema, arguments, device);
  }
  report_traffic(schema.name(), arguments);

  Aliases aliases(device);
  at::Generator generator = default_generator(device.index());
  for (size_t i = first; i < stack->size(); ++i) {
    c10::IValue& value = (*stack)[i];
    if (value.isDevice()) {
      value = c10::Device(c10::kCPU);
    } else if (value.isStorage()) {
      value = aliases.on_host(value.toStorage());
    } else if (value.isGenerator()) {
      generator = std::exchange(value, c10::IValue()).toGenerator();
    } else {
      value = with_tensors_changed(value, [&](const at::Tensor& x) { return aliases.on_host(x); });
    }
  }
  round_factors_to_tf32(schema.name(), stack->data() + first);
  {
    std::optional<LentGenerator> lent;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) {
      lent.emplace(generator);
    }
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  aliases.copy_changes_back();
  for (size_t i = first; i < stack->size(); ++i) {
    (*stack)[i] = with_tensors_changed((*stack)[i], [&](const at::Tensor& x) {
      at::Tensor result = aliases.on_device(x);
      const bool is_wide = x.scalar_type() == at::kDouble || x.scalar_type() == at::kComplexDouble;
      TORCH_CHECK_TYPE(has_float64 || !is_wide || result.is_cpu(),
                       "Cannot convert a tensor to float64: the strict device has no float64");
      return result;
    });
  }
}

Names with_cpu_kernel(const std::string& space) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  Names names;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (op && name.getNamespace() == space && op->hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
      names.insert(c10::toString(name));
    }
  }
  return names;
}

// The operators are served for as long as the result lives.
std::unique_ptr<torch::Library> serve(const std::string& space, const Names& names) {
  auto library = std::make_unique<torch::Library>(
      torch::Library::IMPL, space, c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  for (const std::string& name : names) {
    library->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<run_on_host>());
  }
  return library;
}

void start(int64_t address_of_report) {
  report = c10::bit_cast<decltype(report)>(address_of_report);
  c10::SetAllocator(kType, &memory);
  static Hooks* const hooks = new Hooks;  // PyTorch may ask it until the process ends
  at::RegisterPrivateUse1HooksInterface(hooks);
  Names names = with_cpu_kernel("aten");
  // Their generic kernels would ask a third-party device for operators that the CPU lacks.
  names.insert({"aten::copy_", "aten::convolution", "aten::convolution_backward"});
  static const std::unique_ptr<torch::Library> library = serve("aten", names);
}

void set_mode(bool with_kernels, bool with_float64) {
  static std::unique_ptr<torch::Library> kernels;
  kernels.reset();
  if (with_kernels) {
    Names names = with_cpu_kernel("torchclose");
    names.erase("torchclose::_summarize");  // as on CUDA
    kernels = serve("torchclose", names);
  }
  is_like_cuda = with_kernels;
  has_float64 = with_float64;
}

at::Generator generator_of(int64_t index) {
  return default_generator(static_cast<c10::DeviceIndex>(index));
}

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY(strict, library) {
  library.def("start", start);
  library.def("set_mode", set_mode);
  library.def("generator", generator_of);
}

}  // namespace strict
