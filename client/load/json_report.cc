#include <nlohmann/json.hpp>

#include "client/load/report.h"

namespace cuboid::client {
namespace {

// It writes NaN as null.
using Json = nlohmann::ordered_json;

Json Describe(const Distribution& times) {
  return {{"min", times.Percentile(0)},      {"mean", times.Mean()},
          {"p50", times.Percentile(50)},     {"p90", times.Percentile(90)},
          {"p95", times.Percentile(95)},     {"p99", times.Percentile(99)},
          {"p99.9", times.Percentile(99.9)}, {"max", times.Percentile(100)}};
}

Json Describe(const Report& report, const Summary& stage) {
  const Schedule& schedule = stage.schedule;
  const bool open = schedule.rate > 0;
  Json timeline = Json::array();
  for (const auto& [end_seconds, throughput, p50_ms, p99_ms] : stage.timeline) {
    timeline.push_back({{"end_s", end_seconds},
                        {"throughput", throughput},
                        {"p50_ms", p50_ms},
                        {"p99_ms", p99_ms}});
  }
  const char* arrivals = schedule.poisson ? "poisson" : "constant";
  return {{"concurrency", open ? Json() : Json(schedule.concurrency)},
          {"rate", open ? Json(schedule.rate) : Json()},
          {"arrivals", open ? arrivals : "closed"},
          {"warmup_s", schedule.warmup_seconds},
          {"duration_s", schedule.seconds},
          {"requests", stage.requests},
          {"errors", stage.errors},
          {"statuses", stage.counts},
          {"first_errors", stage.first_messages},
          {"throughput", stage.throughput},
          {"mb_per_s", report.MegabytesPerSecond(stage)},
          {"latency_ms", Describe(stage.latency)},
          {"first_chunk_ms", Describe(stage.first_chunk)},
          {"queue_ms", Describe(stage.queue)},
          {"compute_ms", Describe(stage.compute)},
          {"queue_share", stage.queue_share()},
          {"compute_share", stage.compute_share()},
          {"timeline", timeline}};
}

Json Describe(const ServerFacts& facts) {
  return {{"version", facts.version},
          {"threads", facts.threads},
          {"workers", facts.workers},
          {"isa", facts.isa},
          {"memory_limit", facts.memory_limit}};
}

}  // namespace

std::string ToJson(const Report& report) {
  Json inputs = Json::array();
  for (const auto& [name, spec] : report.inputs) {
    inputs.push_back({{"name", name}, {"type", Name(spec.type)}, {"shape", spec.shape}});
  }
  Json stages = Json::array();
  for (const Summary& stage : report.stages) stages.push_back(Describe(report, stage));
  const Json json = {{"model", report.model},
                     {"server", report.server},
                     {"server_info", report.server_facts ? Describe(*report.server_facts) : Json()},
                     {"api", report.api},
                     {"connections", report.connections},
                     {"checked", report.checked},
                     {"inputs", inputs},
                     {"parameters", report.parameters},
                     {"request_bytes", report.request_bytes},
                     {"reply_bytes", report.reply_bytes},
                     {"has_thresholds", report.has_thresholds},
                     {"passed", report.failures.empty()},
                     {"failures", report.failures},
                     {"stages", stages}};
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace cuboid::client
