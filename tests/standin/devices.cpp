// Gives torch's CPU build "cuda" devices. Their memory is host memory under another label, and each operator
// runs its CPU kernel on an alias. What a GPU would refuse is refused, and what it would wait for is counted.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

extern "C" {
int PyGILState_Check();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

namespace {
using at::Tensor;
using c10::Device, c10::DeviceIndex, c10::DispatchKey, c10::IValue, c10::Storage, c10::Stream;

constexpr int DEVICES = 8;
thread_local DeviceIndex current = 0;
std::atomic<int64_t> waits, launches, used, peak, capacity{INT64_MAX};
std::atomic<int64_t> reports_waits;
std::vector<at::Generator> generators;

// Whoever holds it may need the GIL to free a tensor, so nobody keeps the GIL while waiting for it.
struct : std::recursive_mutex {
  void lock() {
    if (try_lock()) return;
    void* python = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
    std::recursive_mutex::lock();
    if (python) PyEval_RestoreThread(python);
  }
} lock;

Device gpu(int index = -1) { return Device(c10::kCUDA, index < 0 ? current : index); }

// ---- Memory

struct Held {
  Storage memory;
  int64_t bytes;
  ~Held() { used -= bytes; }
};

c10::DataPtr relabel(const Storage& memory, Device device) {
  int64_t bytes = device.is_cuda() ? memory.nbytes() : 0;
  TORCH_CHECK_WITH(OutOfMemoryError, used + bytes <= capacity, "CUDA out of memory. Tried to allocate ", bytes,
                   " bytes.");
  peak = std::max<int64_t>(peak, used += bytes);
  return {const_cast<void*>(memory.data()), new Held{memory, bytes}, [](void* p) { delete static_cast<Held*>(p); },
          device};
}

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override { return relabel(Storage({}, bytes, c10::GetCPUAllocator()), gpu()); }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} allocator;

struct Pinned : c10::Allocator {
  static inline auto& blocks = *new std::map<const char*, size_t>;
  static inline std::mutex guard;
  c10::DataPtr allocate(size_t bytes) override {
    char* block = static_cast<char*>(c10::alloc_cpu(bytes + 1));
    std::scoped_lock held(guard);
    blocks[block] = bytes + 1;
    return {block, block,
            [](void* p) {
              std::scoped_lock held(guard);
              blocks.erase(static_cast<char*>(p));
              c10::free_cpu(p);
            },
            c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
  static bool has(const void* data) {
    std::scoped_lock held(guard);
    auto after = blocks.upper_bound(static_cast<const char*>(data));
    return after != blocks.begin() && data < std::prev(after)->first + std::prev(after)->second;
  }
} pinned;

// ---- One call's aliases

struct Aliases {
  std::vector<std::pair<Storage, Storage>> pairs;  // on the device, on the host
  std::optional<Device> device;

  Storage down(const Storage& storage) {
    for (auto& [own, host] : pairs)
      if (own.is_alias_of(storage)) return host;
    return pairs
        .emplace_back(storage, Storage({}, storage.nbytes(), relabel(storage, c10::kCPU), c10::GetCPUAllocator(), true))
        .second;
  }
  Storage up(const Storage& storage) {
    for (auto& [own, host] : pairs) {
      if (!host.is_alias_of(storage)) continue;
      if (own.data() != host.data())
        own.set_data_ptr_noswap(relabel(host, own.device())), own.set_nbytes(host.nbytes());
      return own;
    }
    return pairs.emplace_back(Storage({}, storage.nbytes(), relabel(storage, *device), &allocator, true), storage)
        .first;
  }
  // Makes `to` show what `from` shows, on the other side.
  void mirror(const Tensor& to, const Tensor& from) {
    if (from.is_sparse()) {
      auto *target = static_cast<at::SparseTensorImpl*>(to.unsafeGetTensorImpl()),
           *source = static_cast<at::SparseTensorImpl*>(from.unsafeGetTensorImpl());
      target->raw_resize_(source->sparse_dim(), source->dense_dim(), from.sizes());
      target->set_indices_and_values_unsafe(flip(source->indices()), flip(source->values()));
      return target->set_coalesced(source->coalesced());
    }
    auto* impl = to.unsafeGetTensorImpl();
    Storage storage = from.is_cuda() ? down(from.storage()) : up(from.storage());
    if (!to.storage().is_alias_of(storage)) impl->set_storage_keep_dtype(storage);
    if (to.sizes() != from.sizes() || to.strides() != from.strides() || to.storage_offset() != from.storage_offset())
      impl->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
  }
  Tensor flip(const Tensor& from) {
    bool host = from.is_cuda();
    c10::DeviceGuard guard(host ? from.device() : *device);
    Tensor to = from.is_sparse()
                    ? at::detail::make_tensor<at::SparseTensorImpl>(
                          c10::DispatchKeySet(host ? DispatchKey::SparseCPU : DispatchKey::SparseCUDA), from.dtype())
                    : at::detail::make_tensor<c10::TensorImpl>(
                          host ? down(from.storage()) : up(from.storage()),
                          c10::DispatchKeySet(host ? DispatchKey::CPU : DispatchKey::CUDA), from.dtype());
    mirror(to, from);
    to._set_conj(from.is_conj()), to._set_neg(from.is_neg());
    return to;
  }
};

IValue each_tensor(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(each_tensor(item, change));
  return list;
}

std::vector<Tensor> tensors_in(const torch::jit::Stack& stack) {
  std::vector<Tensor> found;
  for (auto& value : stack) each_tensor(value, [&](const Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

// ---- Running, waiting and recording

struct Call {
  c10::OperatorHandle op;
  torch::jit::Stack arguments;
  std::vector<Tensor> results;
  DeviceIndex device;
};
std::map<int64_t, std::vector<Call>>& graphs = *new std::map<int64_t, std::vector<Call>>;
std::vector<Call>* capturing = nullptr;
std::vector<std::pair<Tensor, Tensor>> undo, arriving;  // a tensor, and what it is to hold

void arrive() {
  std::scoped_lock held(lock);
  at::AutoDispatchBelowADInplaceOrView below;
  for (auto& [to, value] : std::exchange(arriving, {})) to.copy_(value);
}

void wait(const std::string& what) {
  TORCH_CHECK(!capturing, "CUDA error: operation not permitted when stream is capturing (", what,
              " makes the host wait)");
  if (reports_waits) TORCH_WARN("called a synchronizing CUDA operation");
  waits++, arrive();
}

void on_host(const c10::OperatorHandle& op, torch::jit::Stack& stack, DeviceIndex device) {
  at::AutoDispatchBelowADInplaceOrView below;
  c10::impl::ExcludeDispatchKeyGuard plain(c10::autocast_dispatch_keyset | c10::python_ks);
  at::init_num_threads();  // autograd's thread for the device would keep an old count, which changes the rounding
  if (!op.hasTag(at::Tag::nondeterministic_seeded)) return op.callBoxed(stack);
  at::Generator host = at::detail::getDefaultCPUGenerator();  // the kernel draws from this one
  Tensor before = host.get_state();
  host.set_state(generators.at(device).get_state());
  op.callBoxed(stack);
  if (!capturing) generators[device].set_state(host.get_state());
  host.set_state(before);
}

void run(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  std::scoped_lock held(lock);
  const auto& schema = op.schema();
  const std::string& name = schema.name();
  auto arguments = torch::jit::pop(*stack, schema.arguments().size());
  const bool copy = name == "aten::copy_", indexes = name == "aten::index" || name == "aten::_index_put_impl_";
  const bool view =
      !schema.returns().empty() && schema.returns()[0].alias_info() && !schema.returns()[0].alias_info()->isWrite();
  const bool kernel = !view && !name.starts_with("aten::empty") && name != "aten::resize_" && name != "aten::set_";
  bool blocks = op.hasTag(at::Tag::data_dependent_output) || (op.hasTag(at::Tag::dynamic_output_shape) && !indexes) ||
                name == "aten::_coalesce";

  Aliases aliases;
  std::vector<std::pair<Tensor, Tensor>> inputs, written;
  for (size_t at = 0; at < arguments.size(); at++) {
    IValue& value = arguments[at];
    if (value.isDevice() && value.toDevice().is_cuda())
      aliases.device = gpu(value.toDevice().index()), value = Device(c10::kCPU);
    if (value.isStorage()) value = aliases.down(value.toStorage());
    const auto* info = schema.arguments()[at].alias_info();
    value = each_tensor(value, [&](const Tensor& tensor) {
      const bool index = indexes && at == 1,
                 writes = (info && info->isWrite()) || schema.arguments()[at].name().starts_with("running_");
      blocks |= index && (tensor.is_cpu() || (tensor.scalar_type() == at::kBool && name == "aten::index"));
      if (tensor.is_cpu()) {
        TORCH_CHECK(copy || index || (tensor.dim() == 0 && !writes),
                    "Expected all tensors to be on the same device, but found cuda and cpu in ", name);
        blocks |= copy && !arguments[2].toBool();
        TORCH_CHECK(
            !(copy && capturing) || Pinned::has(tensor.data_ptr()),
            "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU tensor is pinned.");
        // A host scalar is frozen into the graph. A Python number is so already, and a copy would promote dtypes.
        return capturing && !copy && !tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor.clone() : tensor;
      }
      TORCH_CHECK(copy || aliases.device.value_or(tensor.device()) == tensor.device(),
                  "Expected all tensors to be on the same device, but found ", *aliases.device, " and ",
                  tensor.device(), " in ", name);
      aliases.device = tensor.device();
      for (auto& [own, alias] : inputs)
        if (own.is_same(tensor)) return writes ? written.emplace_back(own, alias).second : alias;
      inputs.emplace_back(tensor, aliases.flip(tensor));
      if (writes) written.push_back(inputs.back());
      return inputs.back().second;
    });
  }
  if (!aliases.device) aliases.device = gpu();
  if (blocks) wait(name);
  launches += kernel;
  if (copy && !blocks && !capturing && written.empty() && Pinned::has(arguments[0].toTensor().data_ptr())) {
    arriving.emplace_back(arguments[0].toTensor(), arguments[1].toTensor().clone());  // it lands at the next wait
    return stack->push_back(arguments[0]);
  }
  if (copy && !capturing && !written.empty() && Pinned::has(arguments[1].toTensor().data_ptr()))
    std::erase_if(arriving, [&](auto& pair) {  // the device reads what it has written earlier
      return pair.first.is_alias_of(arguments[1].toTensor()) && (pair.first.copy_(pair.second), true);
    });
  const bool record = capturing && kernel;
  if (record) {
    for (auto& [own, alias] : written)
      if (alias.numel()) undo.emplace_back(alias, alias.clone());
    capturing->push_back({op, arguments, {}, aliases.device->index()});
  }
  try {
    on_host(op, arguments, aliases.device->index());
  } catch (const c10::Error& error) {
    TORCH_CHECK_WITH(OutOfMemoryError, error.msg().find("can't allocate") == std::string::npos, "CUDA out of memory.");
    throw;
  }
  if (record) capturing->back().results = tensors_in(arguments);
  for (auto& [own, alias] : written) aliases.mirror(own, alias);
  for (auto& result : arguments)
    stack->push_back(each_tensor(result, [&](const Tensor& tensor) {
      for (auto& [own, alias] : inputs)
        if (alias.is_same(tensor)) return own;
      return copy ? tensor : aliases.flip(tensor);
    }));
}

// A GPU takes lists in one launch, or a few, if they have one dtype, and tensors at one position are laid out alike.
// Only a copy may change the dtype. Any other call is a loop.
void run_foreach(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const bool copy = op.schema().name() == "aten::_foreach_copy_";
  auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const auto first = arguments[0].toTensorVector();
  bool together = true;
  for (const IValue& value : arguments) {
    if (value.isTensor()) together &= value.toTensor().is_cpu() || value.toTensor().dtype() == first[0].dtype();
    const auto list = value.isTensorList() ? value.toTensorVector() : std::vector<Tensor>();
    for (size_t at = 0; at < list.size() && at < first.size(); at++)
      together = together && list[at].is_cuda() && list[at].is_non_overlapping_and_dense() &&
                 list[at].dtype() == (copy ? list : first)[0].dtype() && list[at].sizes() == first[at].sizes() &&
                 list[at].strides() == first[at].strides();
  }
  const int64_t before = launches;
  op.callBoxedForDispatchKey(DispatchKey::CompositeExplicitAutograd, *stack);  // torch's own loop over the tensors
  if (together) launches = std::min<int64_t>(launches, before + 1);
}

void end_capture() {  // a capture records work and does none
  std::scoped_lock held(lock);
  at::AutoDispatchBelowADInplaceOrView below;
  for (; !undo.empty(); undo.pop_back()) undo.back().first.copy_(undo.back().second);
  capturing = nullptr;
}

void replay(int64_t graph) {
  std::scoped_lock held(lock);
  at::AutoDispatchBelowADInplaceOrView below;
  launches++;
  for (auto& call : graphs.at(graph)) {
    auto stack = call.arguments;
    on_host(call.op, stack, call.device);
    auto results = tensors_in(stack);
    for (size_t at = 0; at < results.size(); at++)
      if (!results[at].is_same(call.results[at])) call.results[at].copy_(results[at]);
  }
}

// ---- Registration

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  Device exchangeDevice(Device device) const override {
    return gpu(std::exchange(current, gpu(device.index()).index()));
  }
  Device getDevice() const override { return gpu(); }
  void setDevice(Device device) const override { exchangeDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override { exchangeDevice(device); }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, gpu(device.index())); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

TORCH_LIBRARY(standin, m) {
  m.def("install", [](std::vector<at::Generator> own) {
    generators = own;
    c10::SetAllocator(c10::kCUDA, &allocator);
    auto& dispatcher = c10::Dispatcher::singleton();
    for (auto [host, key] :
         {std::pair{DispatchKey::CPU, DispatchKey::CUDA}, {DispatchKey::SparseCPU, DispatchKey::SparseCUDA}}) {
      auto* library = new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
      for (auto& op : dispatcher.getAllOpNames())
        if (op.name.starts_with("aten::_foreach_") && key == DispatchKey::CUDA && op.name != "aten::_foreach_mm")
          library->impl(c10::toString(op).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_foreach>());
        else if (op.name.starts_with("aten::") &&
            (dispatcher.findOp(op)->hasKernelForDispatchKey(host) ||
             (op.name == "aten::copy_" && op.overload_name.empty() && key == DispatchKey::CUDA)))
          library->impl(c10::toString(op).c_str(), torch::CppFunction::makeFromBoxedFunction<&run>());
    }
  });
  m.def("host", [](const Tensor& tensor) { return Aliases().flip(tensor); });
  m.def("resize", [](Storage storage, int64_t bytes) {
    Storage memory({}, bytes, c10::GetCPUAllocator());
    std::copy_n(static_cast<const char*>(storage.data()), std::min<size_t>(bytes, storage.nbytes()),
                static_cast<char*>(memory.mutable_data()));
    storage.set_data_ptr_noswap(relabel(memory, storage.device())), storage.set_nbytes(bytes);
  });
  m.def("exchange_device", [](int64_t index) -> int64_t { return std::exchange(current, gpu(index).index()); });
  m.def("counters", []() { return std::vector<int64_t>{waits, launches, used, peak, capturing != nullptr}; });
  m.def("reset_peak", []() { peak = used.load(); });
  m.def("set_capacity", [](int64_t bytes) { capacity = bytes; });
  m.def("wait", [](std::string what) { wait(what); });
  m.def("get_sync_debug_mode", []() { return reports_waits.load(); });
  m.def("set_sync_debug_mode", [](int64_t mode) { reports_waits = mode; });
  m.def("arrive", &arrive);
  m.def("begin_capture", [](int64_t graph) { (capturing = &graphs[graph])->clear(); });
  m.def("end_capture", &end_capture);
  m.def("replay", &replay);
  m.def("forget", [](int64_t graph) {
    std::scoped_lock held(lock);
    graphs.erase(graph);
  });
}
}  // namespace

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  std::string showConfig() const override { return "  - CUDA stand-in\n"; }
  DeviceIndex deviceCount() const override { return DEVICES; }
  DeviceIndex getCurrentDevice() const override { return current; }
  Device getDeviceFromPtr(void*) const override { return gpu(); }
  bool isPinnedPtr(const void* data) const override { return Pinned::has(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at
