// Constructs c10d's NCCL backend. It has no dependency on the Rust bridge, so that
// oracles/nccl_startup.py can compile it alone against each libtorch.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "cuda_symbols.h"

namespace fulmen {

struct NcclConstructors {
  const char* options;
  const char* backend;
};

// The headers do not tell which pair a libtorch exports: 2.14.1 and 2.15 ship the nccl2 header, but
// not these nccl2 symbols.
inline constexpr NcclConstructors NCCL_CONSTRUCTORS[] = {
    // 2.16
    {"_ZN4c10d11NCCLOptionsC1Eb",
     "_ZN4c10d5nccl216ProcessGroupNCCLC1EN3c1013intrusive_ptrINS_5StoreENS2_6detail34intrusive_"
     "target_default_null_typeIS4_EEEEiiNS3_INS_11NCCLOptionsENS6_IS9_EEEE"},
    // 2.11 to 2.15
    {"_ZN4c10d16ProcessGroupNCCL7OptionsC1Eb",
     "_ZN4c10d16ProcessGroupNCCLC1EN3c1013intrusive_ptrINS_5StoreENS1_6detail34intrusive_target_"
     "default_null_typeIS3_EEEEiiNS2_INS0_7OptionsENS5_IS8_EEEE"},
};

inline const NcclConstructors& find_nccl_constructors() {
  for (const auto& symbols : NCCL_CONSTRUCTORS) {
    if (find_cuda_symbol(symbols.options) && find_cuda_symbol(symbols.backend)) {
      return symbols;
    }
  }
  TORCH_CHECK(false, "libtorch_cuda.so is not loaded, or exports no supported NCCL backend");
}

// Constructs a subclass of `Base` whose size is unknown at compile time.
template <class Base, class... Arguments>
c10::intrusive_ptr<Base> construct_by_symbol(const char* symbol, Arguments... arguments) {
  constexpr size_t MAX_OBJECT_BYTES = 1 << 16;
  auto memory = std::unique_ptr<void, void (*)(void*)>(::operator new(MAX_OBJECT_BYTES), ::operator delete);
  const auto constructor = reinterpret_cast<void (*)(void*, Arguments...)>(find_cuda_symbol(symbol));
  constructor(memory.get(), std::move(arguments)...);
  return c10::intrusive_ptr<Base>::unsafe_steal_from_new(static_cast<Base*>(memory.release()));
}

// Equivalent to `init_process_group(device_id=...)`: blocks until all ranks have connected.
inline c10::intrusive_ptr<c10d::Backend> connect_nccl_backend(c10::intrusive_ptr<c10d::Store> store,
                                                              int rank, int size, c10::Device device,
                                                              std::chrono::milliseconds timeout) {
  const auto& symbols = find_nccl_constructors();
  constexpr bool is_high_priority_stream = false;
  auto options = construct_by_symbol<c10d::Backend::Options>(symbols.options, is_high_priority_stream);
  options->timeout = timeout;
  options->group_name = "fulmen";
  auto backend = construct_by_symbol<c10d::Backend>(symbols.backend, std::move(store), rank, size, options);
  backend->setGroupUid(options->group_name);
  try {
    // 2.16 creates the communicator in the first of these calls, and earlier versions in the second.
    backend->setBoundDeviceId(device);
    backend->eagerConnectSingleDevice(device);
  } catch (...) {
    // Not destroyed: after a CUDA error, 2.16's destructor throws, which terminates the process.
    backend.release();
    throw;
  }
  return backend;
}

}  // namespace fulmen
