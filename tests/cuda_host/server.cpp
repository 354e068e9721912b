// Runs the real launch planning and kernels on the host, for requests from standard input.
// tests/support/cuda_host.py writes them.
#include <sys/mman.h>

#include <iostream>
#include <memory>
#include <string>
#include <vector>

#include "cuda/folds.h"
#include "cuda/primitives.cuh"
#include "cuda/profile.h"

namespace torchclose::cuda {
namespace {

template <class T = int64_t>
T next() {
  T value{};
  std::cin >> value;
  return value;
}

double next_double() { return bit_cast<double>(next()); }

// Of exactly the size asked for, so that AddressSanitizer sees one byte too far. A huge one is
// untouched pages, which read as zeros.
std::shared_ptr<char> allocate(size_t size) {
  if (size < (size_t{1} << 30)) {
    return {new char[size], std::default_delete<char[]>()};
  }
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return {static_cast<char*>(pages), [size](char* start) { munmap(start, size); }};
}

DType next_dtype() {
  const auto name = next<std::string>();
#define TORCHCLOSE_MATCH(dtype, type) \
  if (name == #dtype) {               \
    return DType::dtype;              \
  }
  TORCHCLOSE_DTYPES(TORCHCLOSE_MATCH)
#undef TORCHCLOSE_MATCH
  std::abort();
}

// The bytes that come with the request are the end of the operand's memory.
std::shared_ptr<char> next_operand(Operand& operand) {
  operand = {nullptr, next_dtype(), next<bool>(), next<bool>(), next<bool>()};
  const int64_t shift = next();
  const int64_t size = shift + next();
  const int64_t sent = next();
  std::shared_ptr<char> memory = allocate(size);
  std::cin.ignore().read(memory.get() + size - sent, sent);
  operand.data = memory.get() + shift;
  return memory;
}

std::shared_ptr<char> next_optional_operand(Operand& operand) {
  return next<bool>() ? next_operand(operand) : nullptr;
}

void reply(const void* data, int64_t size) {
  std::cout << stand_in::launches << ' ' << stand_in::declined_pairs << ' ' << size << '\n';
  std::cout.write(static_cast<const char*>(data), size).flush();
}

// Replies with the cells, the histogram and the notable elements.
void serve_profile(const Gpu& gpu, Tolerance tolerance) {
  ProfileProblem problem{};
  problem.tolerance = tolerance;
  problem.levels = {next_double(), next_double(), next_double(), next_double()};
  problem.detail = {next<bool>(), next<bool>(), next<bool>()};
  problem.first_index = next();
  for (GridAxis& axis : problem.grid) {
    axis = {next(), next(), next()};
  }
  problem.first_tile = next();
  problem.cell_count = next();
  problem.ndim = next<int>();
  for (int d = 0; d < problem.ndim; ++d) {
    problem.dims[d] = {next(),          {next(), next(), next(), next(), next(), next()},
                       next(),          next(),
                       next(),          next(),
                       {next(), next()}};
  }
  std::vector<std::shared_ptr<char>> memory;
  for (Operand& input : problem.inputs) {
    memory.push_back(next_optional_operand(input));
  }
  problem.rounding = message_rounding(problem.inputs[kA].dtype, problem.inputs[kB].dtype);

  std::vector<double> cells(kTerms * problem.cell_count);
  struct {
    double histogram[kHistogramBins] = {};
    Notable notable = Notable::empty();
  } rest;
  std::vector<Notable> scratch(gpu.max_blocks);
  memset(scratch.data(), 0x55, scratch.size() * sizeof(Notable));
  make_profile(problem, gpu, scratch.data(), {cells.data(), rest.histogram, &rest.notable});
  std::string bytes(reinterpret_cast<const char*>(cells.data()), cells.size() * sizeof(double));
  bytes.append(reinterpret_cast<const char*>(&rest), sizeof(rest));
  reply(bytes.data(), static_cast<int64_t>(bytes.size()));
}

// The nearness to a fill comes in the place of rtol. Replies with the cells.
void serve_accuracy(const Gpu& gpu, Tolerance tolerance) {
  std::vector<accuracy::Totals> cells(next());
  const auto task = static_cast<accuracy::Task>(next<int>());
  const accuracy::FillSizes fill{bit_cast<double>(next()), bit_cast<double>(next()),
                                 bit_cast<double>(next())};
  accuracy::Problem problem{{},     tolerance.equal_nan, task, &fill, tolerance.rtol,
                            next(), next<int>(),         {}};
  for (int d = 0; d < problem.ndim; ++d) {
    problem.dims[d] = {next(), {{next(), next(), next(), next()}}, next(), next(), next(), next(),
                       next()};
  }
  std::vector<std::shared_ptr<char>> memory;
  for (Operand& input : problem.inputs) {
    memory.push_back(next_optional_operand(input));
  }
  measure_accuracy(problem, gpu, cells.data());
  reply(cells.data(), static_cast<int64_t>(cells.size() * sizeof(accuracy::Totals)));
}

void serve(const std::string& fold) {
  const Gpu gpu{nullptr, next<int>(), next<int>(), next()};
  stand_in::last_blocks_only = next<int>();
  stand_in::launches = 0;
  stand_in::declined_pairs = 0;
  Problem problem{};
  problem.tolerance = {next_double(), next_double(), next<bool>(), next<bool>()};
  if (fold == "profile") {
    return serve_profile(gpu, problem.tolerance);
  }
  if (fold == "accuracy") {
    return serve_accuracy(gpu, problem.tolerance);
  }
  problem.ndim = next<int>();
  for (int d = 0; d < problem.ndim; ++d) {
    problem.dims[d] = {next(), {next(), next(), next(), next(), next()}};
  }
  const auto a = next_operand(problem.a);
  const auto b = next_operand(problem.b);
  const auto selection = next_optional_operand(problem.mask);
  const auto atol = next_optional_operand(problem.atol);

  // Outputs start as garbage, as they do from the allocator.
  if (fold == "allclose") {
    static bool leftover = false;
    bool result = leftover = !leftover;
    all_close(problem, gpu, &result);
    reply(&result, 1);
  } else if (fold == "isclose") {
    const auto mask = allocate(problem.numel());
    const int64_t returned = smaller<int64_t>(problem.numel(), 1 << 20);
    char* end = mask.get() + problem.numel() - returned;
    memset(end, 0xaa, returned);
    write_mask(problem, gpu, reinterpret_cast<bool*>(mask.get()));
    reply(end, returned);
  } else {
    std::vector<Record> scratch(1 + gpu.max_blocks, Record::empty());
    if (stand_in::last_blocks_only == 0) {
      memset(scratch.data(), 0x55, scratch.size() * sizeof(Record));
    }
    struct {
      Counts counts;
      Figures figures;
    } summary{};
    make_record(problem, gpu, scratch.data(),
                {&summary.counts, &summary.figures, problem.numel(),
                 is_integer(problem.a.dtype) && is_integer(problem.b.dtype)});
    reply(&summary, sizeof(summary));
  }
}

}  // namespace
}  // namespace torchclose::cuda

int main() {
  for (std::string fold; std::cin >> fold;) {
    torchclose::cuda::serve(fold);
  }
}
