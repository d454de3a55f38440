"""Checks the shim's NCCL start-up against real CUDA builds of libtorch, on a machine with no GPU.

It compiles crates/fulmen-sys/cpp/nccl_backend.h with a small driver program, which loads
libtorch_cuda.so and connects one rank. The driver reports one GPU to libtorch, so that the
backend's constructor succeeds. Binding the device must then fail with CUDA's driver error. It also
checks that libtorch_cuda.so exports the CUDA graph methods that the shim calls.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

SHIM_DIRECTORY = Path(__file__).parent.parent / "crates/fulmen-sys/cpp"
DRIVER_ERROR = re.compile(r"driver version is insufficient|no NVIDIA driver|no CUDA-capable device")
DRIVER_SOURCE = r"""
#include <torch/headeronly/version.h>

#include <iostream>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "nccl_backend.h"

extern "C" int cudaGetDeviceCount(int* count) {
  *count = 1;
  return 0;
}

int main(int argc, char** argv) {
  std::cout << "libtorch " << TORCH_VERSION << std::endl;
  TORCH_CHECK(dlopen(argv[1], RTLD_LAZY), dlerror());
  for (int i = 2; i < argc; ++i) {
    TORCH_CHECK(fulmen::find_cuda_symbol(argv[i]), "missing symbol ", argv[i]);
  }
  std::cout << "  CUDA graph symbols: " << argc - 2 << " found" << std::endl;
  const std::string backend = c10::demangle(fulmen::find_nccl_constructors().backend);
  std::cout << "  constructor: " << backend.substr(0, backend.find('(')) << std::endl;
  try {
    fulmen::connect_nccl_backend(c10::make_intrusive<c10d::HashStore>(), 0, 1, {c10::kCUDA, 0},
                                 std::chrono::seconds(30));
    std::cout << "  connected" << std::endl;
  } catch (const std::exception& error) {
    const std::string message = error.what();
    std::cout << "  error: " << message.substr(0, message.find('\n')) << std::endl;
    std::cerr << message << std::endl;
  }
}
"""


def check_libtorch(libtorch: Path, build_directory: Path) -> bool:
    source, program = build_directory / "driver.cpp", build_directory / "driver"
    source.write_text(DRIVER_SOURCE)
    libraries = libtorch / "lib"
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-DNDEBUG", "-rdynamic"]
    command += [f"-isystem{libtorch / 'include'}", f"-I{SHIM_DIRECTORY}", str(source)]
    command += [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-ltorch_cpu", "-lc10", "-ldl"]
    subprocess.run([*command, "-o", str(program)], check=True)

    graph_symbols = re.findall(r'"(_ZN2at4cuda\w+)"', (SHIM_DIRECTORY / "device.cpp").read_text())
    result = subprocess.run(
        [str(program), str(libraries / "libtorch_cuda.so"), *graph_symbols],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "NCCL_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    print(result.stdout, end="")
    # The C++ stack trace shows whether the error came from the constructor or from a later call.
    binding_call = re.search(r"\w+::(ensureInitialized|eagerConnectSingleDevice)", result.stderr)
    if result.returncode != 0 or not DRIVER_ERROR.search(result.stdout) or not binding_call:
        print(f"  FAILED with exit status {result.returncode}:\n{result.stderr}")
        return False
    print(f"  ok: reached the CUDA driver in {binding_call[0]}")
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "libtorch", type=Path, nargs="+", help="a libtorch or `torch` package directory with CUDA"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        results = [check_libtorch(path.absolute(), Path(directory)) for path in args.libtorch]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
