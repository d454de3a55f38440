// tch 0.26 binds these four functions, which libtorch 2.14 removed. This header is force-included
// in every C++ file of a build, so it must not include libtorch's headers.
#pragma once
#include <stdexcept>
#include <tuple>

namespace torch {
template <class Tensor> Tensor cholesky(const Tensor&, bool) {
  throw std::runtime_error("libtorch 2.14 removed cholesky; use linalg_cholesky");
}
template <class Tensor> Tensor cholesky_out(Tensor&, const Tensor& self, bool upper) {
  return cholesky(self, upper);
}
template <class Tensor> std::tuple<Tensor, Tensor> qr(const Tensor&, bool) {
  throw std::runtime_error("libtorch 2.14 removed qr; use linalg_qr");
}
template <class Tensor>
std::tuple<Tensor, Tensor> qr_out(Tensor&, Tensor&, const Tensor& self, bool some) {
  return qr(self, some);
}
} // namespace torch
