// Declarations for src/device/ffi.rs, which documents them.
#pragma once

#include "fulmen-sys/src/ffi.rs.h"

namespace fulmen {

struct AutocastState;

class Graph {
 public:
  explicit Graph(size_t device);
  ~Graph();
  void end_capture();
  void replay();

 private:
  struct State;
  std::unique_ptr<State> state;
};

void swap_autocast(AutocastState& state);
void set_deterministic(bool enabled);
void set_current_gpu(size_t index);
Tensor* compute_norms(Tensors tensors);
void scale_all(Tensors tensors, const Tensor& factor);
Tensor* upload(const Tensor& tensor, size_t index, bool use_side_stream);
std::unique_ptr<Graph> begin_capture(size_t device);

}  // namespace fulmen
