// The figures of a load test, as a table, as JSON and as a page.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "client/client.h"
#include "client/load/generator.h"

namespace cuboid::client {

// Of times in milliseconds. Without values, every figure is NaN.
class Distribution {
 public:
  Distribution() = default;
  explicit Distribution(std::vector<float> values);

  // The nearest rank: the least value that `percent` of the values do not exceed.
  double Percentile(double percent) const;
  double Mean() const;
  size_t size() const { return sorted_.size(); }

 private:
  std::vector<float> sorted_;
};

// The calls that succeeded within one slice of a stage.
struct Interval {
  double end_seconds;
  double throughput;
  double p50_ms;
  double p99_ms;
};

struct Summary {
  Schedule schedule;
  std::map<std::string, int64_t> counts;
  std::map<std::string, std::string> first_messages;
  int64_t requests = 0;
  int64_t errors = 0;
  // Successes per second within the measured time.
  double throughput = 0;
  // Of the successes that were due within the measured time.
  Distribution latency;
  Distribution first_chunk;
  Distribution queue;
  Distribution compute;
  std::vector<Interval> timeline;

  double error_rate() const;
  double queue_share() const { return queue.Mean() / latency.Mean(); }
  double compute_share() const { return compute.Mean() / latency.Mean(); }
};

Summary Summarize(const Stage& stage);

struct Thresholds {
  std::optional<double> max_p50_ms;
  std::optional<double> max_p99_ms;
  std::optional<double> min_throughput;
  std::optional<double> max_error_rate;

  bool any() const { return max_p50_ms || max_p99_ms || min_throughput || max_error_rate; }
};

// A sentence for each miss. A wrong reply, or a stage without a success, is always one.
std::vector<std::string> Judge(const std::vector<Summary>& stages, const Thresholds& thresholds);

// What the server under test computes with.
struct ServerFacts {
  std::string version;
  int threads = 0;
  int workers = 0;
  std::string isa;
  int64_t memory_limit = 0;
};

struct Report {
  std::string model;
  std::string server;
  std::optional<ServerFacts> server_facts;  // An older server gives none.
  std::string api;
  int connections = 1;
  bool checked = false;
  std::vector<TensorInfo> inputs;
  std::map<std::string, std::string> parameters;
  int64_t request_bytes = 0;
  int64_t reply_bytes = 0;
  std::vector<Summary> stages;
  bool has_thresholds = false;
  std::vector<std::string> failures;

  // Tensor data in both directions together.
  double MegabytesPerSecond(const Summary& stage) const;
};

// Three significant digits, never in scientific notation. NaN is a dash.
std::string FormatFigure(double value);

std::string Headline(const Report& report);
std::string DescribeServer(const Report& report);
// The first row holds the headings.
std::vector<std::vector<std::string>> ToTable(const Report& report);
std::string ToJson(const Report& report);
// One file, with no scripts and no links.
std::string ToHtml(const Report& report);

}  // namespace cuboid::client
