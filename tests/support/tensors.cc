#include "tests/support/tensors.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "kernels/base/visit_type.h"

namespace cuboid::testing {

int64_t Between(Random& random, int64_t low, int64_t high) {
  return low + static_cast<int64_t>(random() % static_cast<uint64_t>(high - low + 1));
}

Tensor RandomTensor(Random& random, const TensorSpec& spec) {
  if (IsFloat(spec.type)) {
    std::normal_distribution<double> normal;
    std::vector<double> values(spec.elements());
    for (double& value : values) value = normal(random);
    return FromDoubles(spec, values);
  }
  Tensor tensor(spec);
  const int64_t largest = spec.type == DataType::kBool ? 1 : 255;
  for (uint8_t& byte : tensor.values<uint8_t>()) byte = Between(random, 0, largest);
  return tensor;
}

std::vector<double> ToDoubles(const Tensor& tensor) {
  return VisitType(tensor.spec().type, [&]<typename T>(std::type_identity<T>) {
    std::vector<double> values;
    values.reserve(tensor.spec().elements());
    for (const T value : tensor.values<T>()) values.push_back(static_cast<double>(value));
    return values;
  });
}

Tensor FromDoubles(const TensorSpec& spec, std::span<const double> values) {
  Tensor tensor(spec);
  Require(std::ssize(values) == spec.elements(), values.size(), " values for ", spec.shape);
  VisitType(spec.type, [&]<typename T>(std::type_identity<T>) {
    std::transform(values.begin(), values.end(), tensor.values<T>().begin(),
                   [](double value) { return static_cast<T>(value); });
  });
  return tensor;
}

bool SameBits(const Tensor& a, const Tensor& b) {
  return a.spec() == b.spec() && std::memcmp(a.data(), b.data(), a.spec().bytes()) == 0;
}

double RelativeError(const Tensor& actual, std::span<const double> expected) {
  constexpr double kMismatch = std::numeric_limits<double>::infinity();
  const std::vector<double> values = ToDoubles(actual);
  if (values.size() != expected.size()) return kMismatch;
  double error = 0;
  double largest = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    if (!std::isfinite(values[i]) || !std::isfinite(expected[i])) {
      if (values[i] == expected[i] || (std::isnan(values[i]) && std::isnan(expected[i]))) continue;
      return kMismatch;
    }
    error = std::max(error, std::abs(values[i] - expected[i]));
    largest = std::max(largest, std::abs(expected[i]));
  }
  return error == 0 ? 0 : error / largest;
}

}  // namespace cuboid::testing
