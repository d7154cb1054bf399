// Stands in for libtorch_cuda in a CPU build of torch: `cuda:N` tensors in host memory, with streams and events.
//
// Kernels run at once. Each stream has a vector clock, which tells whether a real GPU would have been free to run two
// kernels in the other order, and a time at which its queue would be empty, which makes events complete late.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>

#include <chrono>
#include <cstring>
#include <set>
#include <thread>

using namespace c10;

constexpr int kDevices = 4;
// As in torch, a device has its default stream and a pool for each of two priorities.
constexpr int kPoolSize = 32, kStreamsPerDevice = 1 + 2 * kPoolSize, kStreams = kDevices * kStreamsPerDevice;

// What Python can read and set. `State` in runtime.py has the same layout.
struct State {
  int64_t allocated_bytes[kDevices], peak_bytes[kDevices];
  int64_t limit_bytes[kDevices];  // 0 for none
  int64_t touched[kDevices];      // whether this process would have a CUDA context there
  int64_t record_stream_calls, early_frees;
  double frozen_time;             // 0 to follow the host's clock
  bool (*allows_sync)();
};
extern "C" { State state; }

// ---------------------------------------------------------------------------------------------------------- Ordering

// A point in a stream's queue: how many kernels of each stream are known to come before it, and when it is reached.
struct Position {
  std::array<int, kStreams> kernels{};
  double time = 0;

  void follow(const Position& other) {
    const int* theirs = other.kernels.data();
    int* own = kernels.data();
    for (int i = 0; i < kStreams; i++) own[i] = theirs[i] > own[i] ? theirs[i] : own[i];
    time = std::max(time, other.time);
  }
};

// Never destroyed, because tensors are still freed while the process exits.
static auto& mutex = *new std::recursive_mutex;
using Lock = std::lock_guard<std::recursive_mutex>;
static Position queue_end[kStreams], host;
static thread_local int current_device = 0, current_stream[kDevices];

static double now() {
  using namespace std::chrono;
  return state.frozen_time ? state.frozen_time : duration<double>(steady_clock::now().time_since_epoch()).count();
}
static int index_of(Device device) { return device.has_index() ? device.index() : current_device; }
static int number_of(const Stream& stream) { return stream.device_index() * kStreamsPerDevice + stream.id(); }
static int current_number(int device) { return device * kStreamsPerDevice + current_stream[device]; }
static Stream stream_at(int device, int id) { return Stream(Stream::UNSAFE, Device(kCUDA, device), id); }

// Whatever is queued now comes after all that the host has waited for.
static Position& enqueue(int stream) {
  host.time = now();
  queue_end[stream].follow(host);
  state.touched[stream / kStreamsPerDevice] = 1;
  return queue_end[stream];
}

static void block_host(Position until) {
  TORCH_CHECK(state.allows_sync(), "called a synchronizing CUDA operation");
  std::this_thread::sleep_for(std::chrono::duration<double>(until.time - now()));
  Lock lock(mutex);
  host.follow(until);
}

// ------------------------------------------------------------------------------------------------------------ Memory

struct Access {
  int stream, kernel;
  int64_t begin, end;
  bool writes;
};

struct Block {
  int stream;
  int64_t bytes;
  std::vector<Access> accesses;
  std::set<int> recorded_streams;
};
static auto& blocks = *new std::unordered_map<void*, Block>;

// The caching allocator hands a freed block to the next allocation on its stream, whoever else is still using it. So
// by then, each stream has to have waited for these kernels.
static Position must_follow[kStreams];

static void release(void* data) {
  Lock lock(mutex);
  const Block& block = blocks.at(data);
  for (const Access& access : block.accesses) {
    int& kernel = must_follow[block.stream].kernels[access.stream];
    if (!block.recorded_streams.count(access.stream)) kernel = std::max(kernel, access.kernel);
  }
  state.allocated_bytes[block.stream / kStreamsPerDevice] -= block.bytes;
  blocks.erase(data);
  free(data);
}

static struct DeviceMemory final : Allocator {
  DataPtr allocate(size_t bytes) override {
    Lock lock(mutex);
    int device = current_device;
    int64_t total = state.allocated_bytes[device] + bytes, limit = state.limit_bytes[device];
    TORCH_CHECK_WITH(OutOfMemoryError, !limit || total <= limit, "CUDA out of memory. Tried to allocate ", bytes, " bytes.");
    const int* waited_for = enqueue(current_number(device)).kernels.data();
    int* needed = must_follow[current_number(device)].kernels.data();
    for (int i = 0; i < kStreams; i++) state.early_frees += std::exchange(needed[i], 0) > waited_for[i];
    void* data = aligned_alloc(64, bytes / 64 * 64 + 64);
    memset(data, 0xff, bytes);  // so that a float that was never written reads as NaN
    blocks[data] = {current_number(device), static_cast<int64_t>(bytes)};
    state.allocated_bytes[device] = total;
    state.peak_bytes[device] = std::max(state.peak_bytes[device], total);
    return {data, data, release, Device(kCUDA, device)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} device_memory;
REGISTER_ALLOCATOR(kCUDA, &device_memory)

// Notes that a kernel on the current stream of `device` uses `tensor`, and says whether that races with another.
static bool races(const at::Tensor& tensor, int64_t device, bool writes) {
  Lock lock(mutex);
  auto block = blocks.find(tensor.storage().mutable_data());
  if (block == blocks.end() || !tensor.numel()) return false;
  int stream = current_number(device);
  auto& before = enqueue(stream).kernels;
  int64_t begin = tensor.storage_offset() * tensor.itemsize();
  int64_t end = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  bool raced = false;
  std::erase_if(block->second.accesses, [&](const Access& other) {
    raced |= (writes || other.writes) && other.begin < end && begin < other.end && other.kernel > before[other.stream];
    return other.stream == stream && other.begin == begin && other.end == end && other.writes == writes;
  });
  block->second.accesses.push_back({stream, ++before[stream], begin, end, writes});
  return raced;
}

// The same bytes as a CPU tensor, which keeps them alive.
static at::Tensor on_host(const at::Tensor& tensor) {
  auto let_go = [](void* owner) { delete static_cast<Storage*>(owner); };
  DataPtr data(tensor.storage().mutable_data(), new Storage(tensor.storage()), let_go, Device(kCPU));
  Storage storage(Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(data), nullptr, false);
  auto alias = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return alias;
}

// ---------------------------------------------------------------------------------- What torch asks of a CUDA backend

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return Device(kCUDA, current_device); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = index_of(device); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < kDevices, "invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return stream_at(index_of(device), current_stream[index_of(device)]); }
  Stream getDefaultStream(Device device) const override { return stream_at(index_of(device), 0); }
  Stream getNewStream(Device device, int priority) const override { return getStreamFromGlobalPool(device, priority < 0); }
  Stream getStreamFromGlobalPool(Device device, bool urgent) const override {
    static int lent[kDevices][2];
    Lock lock(mutex);
    return stream_at(index_of(device), 1 + kPoolSize * urgent + lent[index_of(device)][urgent]++ % kPoolSize);
  }
  Stream exchangeStream(Stream stream) const override {
    Stream before = getStream(stream.device());
    current_stream[stream.device_index()] = stream.id();
    return before;
  }
  bool queryStream(const Stream& stream) const override { return queue_end[number_of(stream)].time <= now(); }
  void synchronizeStream(const Stream& stream) const override { block_host(queue_end[number_of(stream)]); }
  void synchronizeDevice(DeviceIndex device) const override {
    Position all;
    for (int id = 0; id < kStreamsPerDevice; id++) all.follow(queue_end[device * kStreamsPerDevice + id]);
    block_host(all);
  }

  // An event is the position at which it was last recorded.
  static Position& position(void* event) { return *static_cast<Position*>(event); }
  void record(void** event, const Stream& stream, DeviceIndex device, EventFlag) const override {
    TORCH_CHECK(device == -1 || device == stream.device_index(), "Event device does not match recording stream's device");
    Lock lock(mutex);
    if (!*event) *event = new Position;
    position(*event) = enqueue(number_of(stream));
  }
  void block(void* event, const Stream& stream) const override {
    Lock lock(mutex);
    if (event) queue_end[number_of(stream)].follow(position(event));
  }
  bool queryEvent(void* event) const override { return !event || position(event).time <= now(); }
  void synchronizeEvent(void* event) const override { block_host(event ? position(event) : Position()); }
  double elapsedTime(void* first, void* second, DeviceIndex) const override {
    TORCH_CHECK(queryEvent(first) && queryEvent(second), "Both events must be completed before calculating elapsed time.");
    return (position(second).time - position(first).time) * 1000;
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Position*>(event); }

  void recordDataPtrOnStream(const DataPtr& data, const Stream& stream) const override {
    Lock lock(mutex);
    auto block = blocks.find(data.get());
    if (block == blocks.end() || block->second.stream == number_of(stream)) return;
    block->second.recorded_streams.insert(number_of(stream));
    state.record_stream_calls++;
  }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  int getNumGPUs() const override { return kDevices; }
  DeviceIndex current_device() const override { return ::current_device; }
  DeviceIndex getCurrentDevice() const override { return ::current_device; }
  void setCurrentDevice(DeviceIndex device) const override { ::current_device = device; }
  bool hasPrimaryContext(DeviceIndex device) const override { return state.touched[device]; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

namespace c10d {
// `DistributedDataParallel` needs a timer for its device type.
struct NoTimer : Timer {
  NoTimer(Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return {}; }
};
C10_REGISTER_TYPED_CLASS(TimerRegistry, kCUDA, NoTimer)
}  // namespace c10d

// ------------------------------------------------------------------ Operators that launch no kernel. See kernels.py.

using std::optional;

static at::Tensor empty(IntArrayRef size, optional<ScalarType> dtype, optional<Layout>, optional<Device> device,
                        optional<bool>, optional<MemoryFormat> format) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &device_memory, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype), format);
}

static at::Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<ScalarType> dtype, optional<Layout>,
                                optional<Device> device, optional<bool>) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &device_memory, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype));
}

static const at::Tensor& resize(const at::Tensor& tensor, IntArrayRef size, optional<MemoryFormat> format) {
  DeviceGuard guard(tensor.device());
  return at::native::resize_(tensor, size, format);
}

static void record_stream(at::Tensor& tensor, Stream stream) {
  Guard().recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize);
  m.impl("record_stream", record_stream);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  m.impl("set_.source_Storage", static_cast<at::Tensor& (*)(at::Tensor&, Storage)>(at::native::set_));
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
}

// ------------------------------------------------------------------------------------------------- For runtime.py

TORCH_LIBRARY(simulator, m) {
  m.def("on_host(Tensor tensor) -> Tensor");
  m.def("races(Tensor tensor, int device, bool writes) -> bool");
}
TORCH_LIBRARY_IMPL(simulator, CUDA, m) {
  m.impl("on_host", on_host);
  m.impl("races", races);
}
TORCH_LIBRARY_IMPL(simulator, Autograd, m) {
  m.impl("on_host", torch::CppFunction::makeFallthrough());
  m.impl("races", torch::CppFunction::makeFallthrough());
}

extern "C" {
int get_device() { return current_device; }
void set_device(int device) { current_device = device; }

void keep_busy(int device, double seconds) {
  Lock lock(mutex);
  enqueue(current_number(device)).time += seconds;
}

// Makes the current stream of one device wait for that of another.
void wait_for_device(int waiting, int other) {
  Lock lock(mutex);
  queue_end[current_number(waiting)].follow(enqueue(current_number(other)));
}
}
