#include "client/load/report.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace cuboid::client {
namespace {

Distribution Measured(const Stage& stage, float Sample::*field) {
  std::vector<float> values;
  for (const Sample& sample : stage.samples) {
    if (sample.start_seconds >= 0) values.push_back(sample.*field);
  }
  return Distribution(std::move(values));
}

// In a closed loop, a call that straddles an end of the measured time counts by its share inside,
// so a few long calls still give the right rate. In an open loop a call may spend most of its time
// in a growing queue, so only its end counts.
double Successes(const Stage& stage) {
  double successes = 0;
  for (const Sample& sample : stage.samples) {
    const double start = sample.start_seconds;
    const double end = start + sample.latency_ms / 1e3;
    if (stage.schedule.rate > 0 || end <= start) {
      successes += end < stage.schedule.seconds ? 1 : 0;
    } else {
      const double inside = std::min(end, stage.schedule.seconds) - std::max(start, 0.0);
      successes += std::max(inside, 0.0) / (end - start);
    }
  }
  return successes;
}

}  // namespace

Distribution::Distribution(std::vector<float> values) : sorted_(std::move(values)) {
  std::sort(sorted_.begin(), sorted_.end());
}

double Distribution::Percentile(double percent) const {
  if (sorted_.empty()) return NAN;
  // 99.9% of 1000 must not round up to rank 1000.
  const double rank = std::ceil(percent / 100 * static_cast<double>(size()) - 1e-6);
  return sorted_[std::clamp<size_t>(static_cast<size_t>(rank), 1, size()) - 1];
}

double Distribution::Mean() const {
  if (sorted_.empty()) return NAN;
  return std::accumulate(sorted_.begin(), sorted_.end(), 0.0) / static_cast<double>(size());
}

double Summary::error_rate() const {
  return requests == 0 ? 0 : static_cast<double>(errors) / static_cast<double>(requests);
}

Summary Summarize(const Stage& stage) {
  Summary summary{.schedule = stage.schedule,
                  .counts = stage.counts,
                  .first_messages = stage.first_messages,
                  .latency = Measured(stage, &Sample::latency_ms),
                  .first_chunk = Measured(stage, &Sample::first_chunk_ms),
                  .queue = Measured(stage, &Sample::queue_ms),
                  .compute = Measured(stage, &Sample::compute_ms)};
  for (const auto& [status, count] : stage.counts) {
    summary.requests += count;
    if (status != kOk) summary.errors += count;
  }
  if (stage.schedule.seconds <= 0) return summary;

  // Slices with too few calls would chart only noise.
  const size_t slices = std::clamp<size_t>(stage.samples.size() / 20, 4, 60);
  const double length = stage.schedule.seconds / static_cast<double>(slices);
  std::vector<double> ended(slices);
  std::vector<std::vector<float>> latencies(slices);
  for (const Sample& sample : stage.samples) {
    const double end = std::max(sample.start_seconds + sample.latency_ms / 1e3, 0.0);
    const auto slice = static_cast<size_t>(end / length);
    if (slice >= slices) continue;
    ++ended[slice];
    if (sample.start_seconds >= 0) latencies[slice].push_back(sample.latency_ms);
  }
  for (size_t slice = 0; slice < slices; ++slice) {
    const Distribution latency(std::move(latencies[slice]));
    summary.timeline.push_back({length * static_cast<double>(slice + 1), ended[slice] / length,
                                latency.Percentile(50), latency.Percentile(99)});
  }
  summary.throughput = Successes(stage) / stage.schedule.seconds;
  return summary;
}

std::vector<std::string> Judge(const std::vector<Summary>& stages, const Thresholds& thresholds) {
  std::vector<std::string> failures;
  for (const Summary& stage : stages) {
    const std::string label = Label(stage.schedule);
    if (const auto wrong = stage.counts.find(kWrongReply); wrong != stage.counts.end()) {
      failures.push_back(StrCat(label, ": ", wrong->second, " replies were wrong"));
    }
    if (stage.latency.size() == 0) {
      failures.push_back(label + (stage.requests > 0
                                      ? ": no call succeeded"
                                      : ": no call began in the measured time; raise --duration"));
    }
    const auto check = [&](const char* name, double value, const char* unit,
                           std::optional<double> limit, bool most) {
      if (!limit || !(most ? value > *limit : value < *limit)) return;
      failures.push_back(StrCat(label, ": ", name, " is ", FormatFigure(value), unit,
                                most ? ", over" : ", under", " the limit of ", *limit, unit));
    };
    check("p50", stage.latency.Percentile(50), " ms", thresholds.max_p50_ms, true);
    check("p99", stage.latency.Percentile(99), " ms", thresholds.max_p99_ms, true);
    check("throughput", stage.throughput, "/s", thresholds.min_throughput, false);
    check("the error rate", stage.error_rate(), "", thresholds.max_error_rate, true);
  }
  return failures;
}

double Report::MegabytesPerSecond(const Summary& stage) const {
  return stage.throughput * static_cast<double>(request_bytes + reply_bytes) / 1e6;
}

std::string FormatFigure(double value) {
  if (!std::isfinite(value)) return "-";
  if (value == 0) return "0";
  const int decimals = 2 - static_cast<int>(std::floor(std::log10(std::abs(value))));
  return fmt::format("{:.{}f}", value, std::clamp(decimals, 0, 6));
}

std::string Headline(const Report& report) {
  std::string text = StrCat(report.model, " on ", report.server, " (", report.api, " API",
                            report.checked ? ", replies checked):" : "):");
  for (const auto& [name, spec] : report.inputs) {
    text += StrCat(" ", name, " ", spec.type, " ", spec.shape, ",");
  }
  for (const auto& [key, value] : report.parameters) text += StrCat(" ", key, "=", value, ",");
  text.pop_back();
  return text;
}

std::string DescribeServer(const Report& report) {
  if (!report.server_facts) return "server: it does not say what it computes with";
  const ServerFacts& facts = *report.server_facts;
  return fmt::format(
      "server: version {}, threads {}, workers {}, instruction set {}, memory limit {} MiB",
      facts.version, facts.threads, facts.workers, facts.isa, facts.memory_limit >> 20);
}

std::vector<std::vector<std::string>> ToTable(const Report& report) {
  std::vector<std::vector<std::string>> rows = {{"load", "ok", "failed", "calls/s", "MB/s",
                                                 "p50 ms", "p90", "p99", "p99.9", "first chunk",
                                                 "queue", "compute"}};
  const auto percent = [](double share) {
    return std::isfinite(share) ? fmt::format("{:.0f}%", 100 * share) : "-";
  };
  for (const Summary& stage : report.stages) {
    const auto latency = [&](double at) { return FormatFigure(stage.latency.Percentile(at)); };
    rows.push_back({Label(stage.schedule), StrCat(stage.requests - stage.errors),
                    StrCat(stage.errors), FormatFigure(stage.throughput),
                    FormatFigure(report.MegabytesPerSecond(stage)), latency(50), latency(90),
                    latency(99), latency(99.9), FormatFigure(stage.first_chunk.Percentile(50)),
                    percent(stage.queue_share()), percent(stage.compute_share())});
  }
  return rows;
}

}  // namespace cuboid::client
