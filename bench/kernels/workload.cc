#include "bench/kernels/workload.h"

#include <cmath>
#include <cstring>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <random>

namespace cuboid::bench {
namespace {

void ReadConvolution(const nlohmann::json& entry, Workload& w) {
  const Axes3 size = entry.at("size");
  const Axes3 kernel = entry.at("kernel");
  w.groups = entry.at("groups");
  w.stencil = {.strides = entry.at("strides"),
               .dilations = entry.at("dilations"),
               .padding = {.before = entry.at("pads"), .after = entry.at("pads")},
               .transposed = w.op == "conv3d_transpose"};
  const int64_t inputs = entry.at("in_channels");
  const int64_t outputs = entry.at("out_channels");
  w.input.shape = {1, size[0], size[1], size[2], inputs};
  w.filter.shape = {kernel[0], kernel[1], kernel[2], inputs / w.groups, outputs};
  w.output.shape =
      StencilGeometry::Plan(w.input.shape, kernel, w.stencil, "filter").OutputShape(outputs);
}

void ReadMove(const nlohmann::json& entry, Workload& w) {
  const std::map<std::string, DataType> types = {{"float32", DataType::kFp32},
                                                 {"uint8", DataType::kUint8},
                                                 {"int16", DataType::kInt16},
                                                 {"int32", DataType::kInt32},
                                                 {"int64", DataType::kInt64}};
  w.output = w.input = {types.at(entry.at("dtype")), entry.at("shape").get<Shape>()};
  w.perm = entry.value("perm", Shape{});
  for (size_t i = 0; i < w.perm.size(); ++i) w.output.shape[i] = w.input.shape[w.perm[i]];
  w.block_shape = entry.value("block_shape", Shape{});
  for (size_t i = 0; i < w.block_shape.size(); ++i) {
    const Shape pair = entry.at("paddings").at(i);
    w.paddings.insert(w.paddings.end(), pair.begin(), pair.end());
    w.output.shape[0] *= w.block_shape[i];
    w.output.shape[i + 1] = (w.input.shape[i + 1] + pair[0] + pair[1]) / w.block_shape[i];
  }
}

void Fill(Tensor& tensor) {
  std::minstd_rand random(tensor.spec().elements());
  if (tensor.spec().type != DataType::kFp32) {
    for (uint8_t& byte : tensor.values<uint8_t>()) byte = static_cast<uint8_t>(random() % 61);
    return;
  }
  std::normal_distribution<float> normal;
  std::vector<float> table(1 << 16);
  for (float& value : table) value = normal(random);
  for (float& value : tensor.values<float>()) value = table[random() % table.size()];
}

Shape Unravel(int64_t index, const Shape& shape) {
  Shape at(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; index /= shape[axis]) at[axis] = index % shape[axis];
  return at;
}

// Or -1 outside the tensor.
int64_t Ravel(const Shape& at, const Shape& shape) {
  int64_t index = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (at[axis] < 0 || at[axis] >= shape[axis]) return -1;
    index = index * shape[axis] + at[axis];
  }
  return index;
}

double ExactConvolution(const Problem& problem, const Shape& at) {
  const Workload& w = problem.workload;
  const Shape& filter = w.filter.shape;
  const Shape taps(filter.begin(), filter.begin() + 3);
  double sum = 0;
  for (int64_t tap = 0; tap < ElementCount(taps); ++tap) {
    Shape from = {0, 0, 0, 0, at[4] / (filter[4] / w.groups) * filter[3]};
    const Shape position = Unravel(tap, taps);
    for (size_t i = 0; i < 3; ++i) {
      const int64_t shift = position[i] * w.stencil.dilations[i] - w.stencil.padding.before[i];
      const int64_t stride = w.stencil.strides[i];
      const int64_t back = at[i + 1] - shift;
      from[i + 1] = !w.stencil.transposed ? at[i + 1] * stride + shift
                    : back % stride == 0  ? back / stride
                                          : -1;
    }
    const int64_t first = Ravel(from, w.input.shape);
    for (int64_t c = 0; c < filter[3] && first >= 0; ++c) {
      sum += double{problem.input.values<float>()[first + c]} *
             problem.filter->values<float>()[(tap * filter[3] + c) * filter[4] + at[4]];
    }
  }
  return sum;
}

bool MovedRight(const Problem& problem, int64_t index) {
  const Workload& w = problem.workload;
  const Shape at = Unravel(index, w.output.shape);
  Shape from = at;
  for (size_t i = 0; i < w.perm.size(); ++i) from[w.perm[i]] = at[i];
  if (!w.block_shape.empty()) {
    const Shape offset = Unravel(at[0] / w.input.shape[0], w.block_shape);
    from[0] = at[0] % w.input.shape[0];
    for (size_t i = 0; i < offset.size(); ++i) {
      from[i + 1] = at[i + 1] * w.block_shape[i] + offset[i] - w.paddings[2 * i];
    }
  }
  const int64_t source = Ravel(from, w.input.shape);
  const int64_t size = SizeOf(w.input.type);
  const std::array<std::byte, 8> padding = {};
  return std::memcmp(problem.output.data() + index * size,
                     source < 0 ? padding.data() : problem.input.data() + source * size, size) == 0;
}

}  // namespace

double Workload::DirectFlops() const {
  const TensorSpec& volume = stencil.transposed ? input : output;
  const int64_t voxels = volume.elements() / volume.shape[4];
  return 2 * static_cast<double>(voxels) * static_cast<double>(filter.elements());
}

std::vector<Workload> ReadWorkloads(const std::string& path) {
  std::vector<Workload> workloads;
  for (const nlohmann::json& entry : nlohmann::json::parse(std::ifstream(path))) {
    Workload& w = workloads.emplace_back(Workload{entry.at("name"), entry.at("op")});
    (entry.contains("kernel") ? ReadConvolution : ReadMove)(entry, w);
  }
  return workloads;
}

Problem::Problem(const Workload& workload)
    : workload(workload),
      input(workload.input),
      filter(std::make_shared<Tensor>(workload.filter)),
      output(workload.output) {
  Fill(input);
  Fill(*filter);
  std::memset(output.data(), 0xff, workload.output.bytes());
}

double Problem::Error() const {
  const int64_t elements = workload.output.elements();
  std::mt19937_64 random(1);
  double error = 0;
  double largest = 0;
  for (int64_t sample = 0; sample < 8192; ++sample) {
    const auto index =
        static_cast<int64_t>(sample < 2 ? sample * (elements - 1) : random() % elements);
    if (!workload.is_convolution()) {
      if (!MovedRight(*this, index)) return INFINITY;
      continue;
    }
    const double exact = ExactConvolution(*this, Unravel(index, workload.output.shape));
    const double actual = output.values<float>()[index];
    if (!std::isfinite(actual)) return INFINITY;
    error = std::max(error, std::abs(actual - exact));
    largest = std::max(largest, std::abs(exact));
  }
  return error == 0 ? 0 : error / largest;
}

}  // namespace cuboid::bench
