// libtorch_cuda is loaded at run time and its headers need the CUDA toolkit, so the shim resolves
// its functions by their mangled names.
#pragma once

#include <dlfcn.h>

namespace fulmen {

// Null if libtorch_cuda does not export `name`, or was not loaded before the first call.
inline void* find_cuda_symbol(const char* name) {
  static void* const library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  return library ? dlsym(library, name) : nullptr;
}

}  // namespace fulmen
