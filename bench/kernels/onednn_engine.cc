// oneDNN at its best: each layout is tried and the fastest kept, and no reorder is timed.
#include <cstring>
#include <oneapi/dnnl/dnnl.hpp>

#include "bench/kernels/engines.h"

namespace cuboid::bench {
namespace {

using dnnl::memory;
using Tag = memory::format_tag;
constexpr memory::data_type kF32 = memory::data_type::f32;

const dnnl::engine& Cpu() {
  static const dnnl::engine kEngine(dnnl::engine::kind::cpu, 0);
  return kEngine;
}

void Execute(const dnnl::primitive& primitive, const std::unordered_map<int, memory>& arguments) {
  static dnnl::stream stream(Cpu());
  primitive.execute(stream, arguments);
  stream.wait();
}

void Reorder(const memory& from, const memory& to) {
  Execute(dnnl::reorder(from, to), {{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}});
}

// In Cuboid's own kind of buffer, so that both sides have huge pages.
memory Allocate(const memory::desc& description, std::vector<Buffer>& buffers) {
  const auto bytes = static_cast<int64_t>(description.get_size());
  return {description, Cpu(), buffers.emplace_back(bytes).data()};
}

memory ChannelsLast(Tensor& tensor) {
  const Shape& s = tensor.spec().shape;
  return {{{s[0], s[4], s[1], s[2], s[3]}, kF32, Tag::ndhwc}, Cpu(), tensor.data()};
}

memory Filter(Problem& problem) {
  const int64_t groups = problem.workload.groups;
  const Shape& s = problem.workload.filter.shape;
  const memory::desc description =
      groups == 1
          ? memory::desc({s[4], s[3], s[0], s[1], s[2]}, kF32, Tag::dhwio)
          : memory::desc({groups, s[4] / groups, s[3], s[0], s[1], s[2]}, kF32, Tag::dhwigo);
  return {description, Cpu(), problem.filter->data()};
}

template <typename Primitive>
std::optional<Prepared> PrepareConvolution(Problem& problem, dnnl::algorithm algorithm,
                                           Tag input_layout, Tag output_layout) {
  const StencilOptions& stencil = problem.workload.stencil;
  const memory input = ChannelsLast(problem.input);
  const memory output = ChannelsLast(problem.output);
  const memory filter = Filter(problem);
  const auto dims = [](const Axes3& v, int64_t less = 0) {
    return memory::dims{v[0] - less, v[1] - less, v[2] - less};
  };
  const typename Primitive::primitive_desc plan(
      Cpu(), dnnl::prop_kind::forward_inference, algorithm,
      {input.get_desc().get_dims(), kF32, input_layout},
      {filter.get_desc().get_dims(), kF32, Tag::any},
      {output.get_desc().get_dims(), kF32, output_layout}, dims(stencil.strides),
      dims(stencil.dilations, 1), dims(stencil.padding.before), dims(stencil.padding.after), {},
      true);
  // Its reference implementation takes minutes.
  if (!plan || std::strstr(plan.impl_info_str(), "ref") != nullptr) return std::nullopt;

  const auto buffers = std::make_shared<std::vector<Buffer>>();
  const std::unordered_map<int, memory> arguments = {
      {DNNL_ARG_SRC, Allocate(plan.src_desc(), *buffers)},
      {DNNL_ARG_WEIGHTS, Allocate(plan.weights_desc(), *buffers)},
      {DNNL_ARG_DST, Allocate(plan.dst_desc(), *buffers)}};
  Reorder(input, arguments.at(DNNL_ARG_SRC));
  Reorder(filter, arguments.at(DNNL_ARG_WEIGHTS));
  return Prepared{[primitive = Primitive(plan), arguments, buffers] {
                    return Milliseconds([&] { Execute(primitive, arguments); });
                  },
                  [arguments, output] { Reorder(arguments.at(DNNL_ARG_DST), output); }};
}

std::optional<Prepared> PrepareTranspose(Problem& problem) {
  const Workload& w = problem.workload;
  Shape shape = w.output.shape;
  Shape strides = Permute(DenseStrides(w.input.shape), AxisOrder(w.perm.begin(), w.perm.end()));
  int64_t size = SizeOf(w.input.type);
  // It has no 16-bit or 64-bit integers, and as BF16 some values would change. They move as pairs.
  if (size == 2 || size == 8) {
    size /= 2;
    for (int64_t& stride : strides) stride *= 2;
    shape.push_back(2);
    strides.push_back(1);
  }
  const memory::data_type type = w.input.type == DataType::kFp32 ? kF32
                                 : size == 1                     ? memory::data_type::u8
                                                                 : memory::data_type::s32;
  const memory from({shape, type, strides}, Cpu(), problem.input.data());
  const memory to({shape, type, DenseStrides(shape)}, Cpu(), problem.output.data());
  return Prepared{
      [reorder = dnnl::reorder(from, to), from, to] {
        return Milliseconds([&] { Execute(reorder, {{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}}); });
      },
      [] {}};
}

}  // namespace

std::optional<Prepared> PrepareOneDnn(Problem& problem, Isa isa, int /*threads*/) {
  if (problem.workload.op == "transpose") return PrepareTranspose(problem);
  if (!problem.workload.is_convolution()) return std::nullopt;
  const Tag blocked = isa == Isa::kAvx512 ? Tag::nCdhw16c : Tag::nCdhw8c;
  std::optional<Prepared> best;
  double best_time = 0;
  for (const auto& [input, output] :
       {std::pair(Tag::any, Tag::any), std::pair(Tag::ndhwc, Tag::ndhwc),
        std::pair(blocked, blocked), std::pair(Tag::ncdhw, blocked)}) {
    const std::optional<Prepared> candidate =
        problem.workload.stencil.transposed
            ? PrepareConvolution<dnnl::deconvolution_forward>(
                  problem, dnnl::algorithm::deconvolution_direct, input, output)
            : PrepareConvolution<dnnl::convolution_forward>(
                  problem, dnnl::algorithm::convolution_auto, input, output);
    if (!candidate) continue;
    double time = candidate->run();
    if (!best || time < 3 * best_time) time = std::min({time, candidate->run(), candidate->run()});
    if (!best || time < best_time) {
      best = candidate;
      best_time = time;
    }
  }
  return best;
}

}  // namespace cuboid::bench
