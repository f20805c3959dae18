#include "kernels/ops/index/gather_runs.h"

#include <cstring>
#include <memory>

#include "kernels/ops/loops/tiles.h"

namespace cuboid {
namespace {

class GatherRunsKernel final : public PlanewiseOperator {
 public:
  GatherRunsKernel(const TensorSpec& output, int64_t runs)
      : PlanewiseOperator(output), runs_(runs), run_bytes_(output.bytes() / runs) {}

  std::optional<Range> InputPlanes(int /*input*/, Range /*planes*/) const override {
    return std::nullopt;
  }
  int64_t Portions(Range planes) const override { return PortionsByElements(planes, 4); }

  void Run(const RunArguments& arguments) const override {
    constexpr int64_t kRunsAhead = 8;
    const int64_t plane_runs = runs_ / PlaneCount(output().shape);
    const auto* sources = arguments.inputs[1].at<const int32_t>(0);
    const std::byte* input = arguments.inputs[0].data;
    const TileGrid grid = {.rows = plane_runs, .cell_elements = output().elements() / runs_};
    ForEachTile(arguments, arguments.planes, grid, [&](const Tile& tile) {
      for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
        const int64_t run = tile.plane * plane_runs + row;
        const int64_t coming = std::max(sources[std::min(run + kRunsAhead, runs_ - 1)], 0);
        __builtin_prefetch(input + coming * run_bytes_);
        std::byte* to = arguments.output.at<std::byte>(tile.plane) + row * run_bytes_;
        if (sources[run] < 0) {
          std::memset(to, 0, run_bytes_);
        } else {
          std::memcpy(to, input + sources[run] * run_bytes_, run_bytes_);
        }
      }
    });
  }

 private:
  int64_t runs_;
  int64_t run_bytes_;
};

}  // namespace

OperatorPtr op::GatherRuns::Choose(const Target& /*target*/, Specs inputs) const {
  return std::make_shared<GatherRunsKernel>(Output(inputs), inputs[1].elements());
}

}  // namespace cuboid
