#include "client/cli/profile.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <nlohmann/json.hpp>

#include "client/cli/terminal.h"
#include "client/load/report.h"

namespace cuboid::client {
namespace {

using Row = std::vector<std::string>;
using std::chrono::nanoseconds;

struct Total {
  std::string kind;
  int nodes = 0;
  nanoseconds time{0};
  double flops = 0;

  void Add(const NodeProfile& node) {
    ++nodes;
    time += node.time;
    flops += node.flops;
  }
};

// The slowest kind comes first.
std::vector<Total> TotalsByKind(const std::vector<NodeProfile>& nodes) {
  std::vector<Total> totals;
  for (const NodeProfile& node : nodes) {
    const auto found = std::find_if(totals.begin(), totals.end(),
                                    [&](const Total& total) { return total.kind == node.kind; });
    (found != totals.end() ? *found : totals.emplace_back(Total{node.kind})).Add(node);
  }
  std::stable_sort(totals.begin(), totals.end(),
                   [](const Total& a, const Total& b) { return a.time > b.time; });
  return totals;
}

Row WithFigures(Row row, nanoseconds time, double flops, nanoseconds whole) {
  const auto ns = static_cast<double>(time.count());
  const double share = ns / static_cast<double>(std::max<int64_t>(whole.count(), 1));
  row.push_back(fmt::format("{:.3f}", ns / 1e6));
  row.push_back(fmt::format("{:.1f}%", 100 * share));
  row.push_back(flops > 0 ? FormatFigure(flops / ns) : "-");
  return row;
}

double Microseconds(nanoseconds time) {
  return std::chrono::duration<double, std::micro>(time).count();
}

}  // namespace

std::string FormatProfile(const std::vector<NodeProfile>& nodes) {
  Total whole{"total"};
  for (const NodeProfile& node : nodes) whole.Add(node);

  std::vector<Row> by_node = {{"node", "kind", "algorithm", "shape", "ms", "share", "GFLOP/s"}};
  for (const NodeProfile& node : nodes) {
    by_node.push_back(WithFigures(
        {node.name, node.kind, node.algorithm.empty() ? "-" : node.algorithm, StrCat(node.shape)},
        node.time, node.flops, whole.time));
  }
  std::vector<Total> totals = TotalsByKind(nodes);
  totals.push_back(whole);
  std::vector<Row> by_kind = {{"kind", "nodes", "ms", "share", "GFLOP/s"}};
  for (const Total& total : totals) {
    by_kind.push_back(
        WithFigures({total.kind, StrCat(total.nodes)}, total.time, total.flops, whole.time));
  }
  return FormatTable(by_node, 4) + '\n' + FormatTable(by_kind, 1);
}

std::string ToChromeTrace(const std::vector<NodeProfile>& nodes) {
  using Json = nlohmann::json;
  Json events = Json::array();
  for (const NodeProfile& node : nodes) {
    for (const NodeProfile::Step& step : node.steps) {
      events.push_back({{"name", node.name.empty() ? node.kind : node.name},
                        {"cat", node.kind},
                        {"ph", "X"},  // An event with a duration.
                        {"ts", Microseconds(step.start)},
                        {"dur", Microseconds(step.duration)},
                        {"pid", 1},
                        {"tid", 1},
                        {"args", {{"algorithm", node.algorithm}, {"shape", node.shape}}}});
    }
  }
  const Json trace = {{"traceEvents", events}, {"displayTimeUnit", "ms"}};
  return trace.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace cuboid::client
