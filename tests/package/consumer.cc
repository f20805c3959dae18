// Convolves ones with ones, in this process and on a server, and prints a corner and the centre.
#include <array>
#include <iostream>

#include "client/client.h"
#include "kernels/api/eigen.h"
#include "kernels/api/operations.h"

namespace {

void Print(const char* name, const cuboid::Tensor& result) {
  const auto* values = reinterpret_cast<const float*>(result.view().data);
  std::cout.precision(4);
  std::cout << name << ' ' << values[0] << ' ' << values[13] << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  std::array<float, 27> ones{};
  ones.fill(1);
  const auto* bytes = reinterpret_cast<const std::byte*>(ones.data());
  const cuboid::ConstTensorView input{{cuboid::DataType::kFp32, {1, 3, 3, 3, 1}}, bytes};
  const cuboid::ConstTensorView filter{{cuboid::DataType::kFp32, {3, 3, 3, 1, 1}}, bytes};

  Print("kernels", cuboid::PlanConv3d(input.spec, filter).Run(input));
  const cuboid::client::Client client({.server = argv[1]});
  Print("client",
        client.Run({"conv3d", {{"input", input}, {"filter", filter}}}).outputs.at("output"));
}
