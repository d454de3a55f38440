// Memory, threads, devices and random number generators.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>
#include <torch/headeronly/version.h>
#include <torch/library.h>

#include "fulmen-sys/src/ffi.rs.h"

namespace fulmen {
namespace {

std::optional<size_t> find_generator_index(const c10::FunctionSchema& schema) {
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const auto optional = schema.arguments()[i].type()->castRaw<c10::OptionalType>();
    if (optional && optional->getElementType()->kind() == c10::TypeKind::GeneratorType) {
      return i;
    }
  }
  return std::nullopt;
}

void inject_thread_generator(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                c10::Stack* stack) {
  const auto& schema = op.schema();
  auto& argument = (*stack)[stack->size() - schema.arguments().size() + *find_generator_index(schema)];
  if (argument.isNone() && keys.highestBackendKey() == c10::BackendComponent::CPUBit) {
    if (const Generator* generator = thread_generator()) {
      argument = *generator;
    }
  }
  constexpr c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER,
                                      c10::DispatchKey::BackendSelect);
  op.redispatchBoxed(keys & below, stack);
}

#ifdef MADV_HUGEPAGE
// Wraps libtorch's allocator to request huge pages for large tensors, which glibc remaps on every
// step and would fault in 4 KiB at a time. libtorch's THP option also page-aligns small tensors.
struct HugePageAllocator final : c10::Allocator {
  static constexpr uintptr_t HUGE_PAGE_BYTES = 2 << 20;

  HugePageAllocator() { c10::SetCPUAllocator(this); }

  c10::DataPtr allocate(size_t bytes) override {
    auto memory = inner->allocate(bytes);
    if (bytes >= 2 * HUGE_PAGE_BYTES) {
      const auto start = reinterpret_cast<uintptr_t>(memory.get());
      const auto padding = -start % HUGE_PAGE_BYTES;
      madvise(reinterpret_cast<void*>(start + padding), (bytes - padding) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES, MADV_HUGEPAGE);
    }
    return memory;
  }

  c10::DeleterFnPtr raw_deleter() const override { return inner->raw_deleter(); }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    inner->copy_data(to, from, bytes);
  }

  c10::Allocator* inner = c10::GetCPUAllocator();
};

// Never destroyed, because tensors may be allocated until the process exits.
const auto* const huge_page_allocator = new HugePageAllocator;
#endif

}  // namespace

// Runs before main, because the dispatcher may not be changed while other threads use it.
// Factory ops already have a kernel at this key, and call the random ops that are wrapped here.
TORCH_LIBRARY_IMPL(aten, BackendSelect, library) {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (op && find_generator_index(op->schema()) &&
        !op->hasKernelForDispatchKey(c10::DispatchKey::BackendSelect)) {
      library.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<inject_thread_generator>());
    }
  }
}

std::unique_ptr<Generator> seeded_generator(uint64_t seed) {
  return std::make_unique<Generator>(at::detail::createCPUGenerator(seed));
}

std::unique_ptr<Generator> filled_generator(uint64_t seed, rust::Slice<const uint32_t> state) {
  auto generator = seeded_generator(seed);
  auto* impl = generator->get<at::CPUGeneratorImpl>();
  auto engine = impl->engine();
  auto data = engine.data();
  std::copy_n(state.data(), std::min(state.size(), data.state_.size()), data.state_.begin());
  engine.set_data(data);
  impl->set_engine(engine);
  return generator;
}

void swap_cuda_stream(size_t device, uint64_t& seed, uint64_t& offset) {
  auto generator = at::globalContext().defaultGenerator({at::kCUDA, c10::DeviceIndex(device)});
  const std::lock_guard lock(generator.mutex());
  const auto previous = std::pair(generator.current_seed(), generator.get_offset());
  generator.set_current_seed(seed);
  generator.set_offset(offset);
  std::tie(seed, offset) = previous;
}

size_t thread_count() noexcept { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

void run_parallel(size_t workers, const Job& job) noexcept {
  // Uses the full OpenMP team even for fewer workers: libgomp terminates threads that a region omits.
#pragma omp parallel for schedule(static, 1)
  for (size_t worker = 0; worker < workers; ++worker) {
    job.run(worker);
  }
}

rust::String libtorch_version() { return TORCH_VERSION; }

rust::String cpu_capability() { return at::get_cpu_capability(); }

size_t libtorch_address() noexcept { return reinterpret_cast<size_t>(&at::get_cpu_capability); }

bool cuda_is_registered() { return at::detail::getCUDAHooks().isBuilt(); }

size_t cuda_device_count() { return at::detail::getCUDAHooks().deviceCount(); }

}  // namespace fulmen
