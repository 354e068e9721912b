// Runs a saved TorchScript model that calls torchclose, with no Python. See docs/cpp.md.
// The model takes two tensors and returns a tuple that begins with a verdict.
#include <dlfcn.h>
#include <torch/script.h>

#include <iostream>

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
  torch::jit::Module model = torch::jit::load(argv[2]);
  const at::Tensor reference = at::ones({1000});
  for (const double error : {1e-7, 1.0}) {
    const c10::IValue result = model.forward({reference + error, reference});
    const bool close = result.toTupleRef().elements()[0].toTensor().item<bool>();
    std::cout << (close ? "close" : "not close") << '\n';
  }
}
