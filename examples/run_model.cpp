// Runs a saved model that calls torchclose, with no Python. See docs/reference.md.
// The model takes two tensors of 1,000 floats, and its first result is a verdict.
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/script.h>

#include <iostream>

namespace {

at::Tensor run(const std::string& model, const at::Tensor& a, const at::Tensor& b) {
  if (model.ends_with(".pt2")) {
    return torch::inductor::AOTIModelPackageLoader(model).run({a, b})[0];
  }
  return torch::jit::load(model).forward({a, b}).toTupleRef().elements()[0].toTensor();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: run_model LIBTORCHCLOSE MODEL\n";
    return 2;
  }
  // Loading the library registers the operators.
  if (dlopen(argv[1], RTLD_NOW) == nullptr) {
    std::cerr << dlerror() << '\n';
    return 2;
  }
  const at::Tensor reference = at::ones({1000});
  for (const double error : {1e-7, 1.0}) {
    const bool close = run(argv[2], reference + error, reference).item<bool>();
    std::cout << (close ? "close" : "not close") << '\n';
  }
}
