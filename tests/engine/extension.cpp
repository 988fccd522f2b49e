// A C++ extension that reads and writes tensors without any operator, as custom kernels do.
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/utils/pybind.h>

PYBIND11_MODULE(doubling, module) {
  module.def("in_place", [](at::Tensor x) {
    for (int64_t i = 0; i < x.numel(); ++i) x.data_ptr<double>()[i] *= 2;
  });
  module.def("of", [](const at::Tensor& x) {
    auto result = at::zeros_like(x);
    auto *from = x.const_data_ptr<double>(), *to = result.const_data_ptr<double>();
    for (int64_t i = 0; i < x.numel(); ++i) const_cast<double*>(to)[i] = 2 * from[i];
    return result;
  });
}
