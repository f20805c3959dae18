#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <string_view>
#include <utility>

#include "client/load/report.h"

namespace cuboid::client {
namespace {

constexpr std::string_view kStyle = R"(
:root{color-scheme:light dark;--line:#8884}
body{font:15px/1.5 system-ui,sans-serif;max-width:1120px;margin:2em auto;padding:0 1em}
h1{margin-bottom:0;font-size:1.6em}h2{font-size:1.05em;margin:1em 0 0}p{overflow-wrap:anywhere}
.scroll{overflow-x:auto}table{border-collapse:collapse;width:100%;font-variant-numeric:tabular-nums}
th,td{padding:.35em .6em;border-bottom:1px solid var(--line);text-align:right;white-space:nowrap}
tr>:first-child{text-align:left}.note{opacity:.7;font-size:.9em}
.pass,.fail{padding:.5em .8em;border-left:4px solid #009e73;background:#009e7322}
.fail{border-color:#d55e00;background:#d55e0022}
.charts{display:grid;grid-template-columns:repeat(auto-fit,minmax(min(440px,100%),1fr));gap:0 2em}
svg{width:100%}svg text{font-size:12px;fill:currentColor}svg line{stroke:var(--line)}
.key{margin-right:1em;font-size:.9em;display:inline-block}
)";

// Okabe and Ito's colours, which stay distinct for colour-blind readers.
constexpr std::array<const char*, 6> kColours = {"#0072b2", "#e69f00", "#009e73",
                                                 "#d55e00", "#cc79a7", "#56b4e9"};

std::string Escape(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    const bool special = std::string_view("<>&\"'").find(c) != std::string_view::npos;
    escaped += special ? fmt::format("&#{};", static_cast<int>(c)) : std::string(1, c);
  }
  return escaped;
}

struct Series {
  std::string name;
  std::vector<std::pair<double, double>> points;  // A y of NaN breaks the line.
};

using Ticks = std::vector<std::pair<double, std::string>>;

// From 0 to at least `most`, in steps of 1, 2 or 5 times a power of ten.
Ticks RoundTicks(double most) {
  if (most <= 0) most = 1;
  double step = std::pow(10, std::floor(std::log10(most / 5)));
  for (const double factor : {2.0, 2.5, 2.0}) {
    if (most / step > 6) step *= factor;
  }
  Ticks ticks;
  for (int i = 0; (i - 1) * step < most * (1 - 1e-9); ++i) {
    ticks.emplace_back(i * step, fmt::format("{:g}", i * step));
  }
  return ticks;
}

std::string Chart(std::string_view title, std::string_view x_title, const Ticks& x_ticks,
                  const std::vector<Series>& lines) {
  constexpr double kLeft = 56;
  constexpr double kRight = 516;
  constexpr double kTop = 12;
  constexpr double kBottom = 236;
  double highest = 0;
  for (const Series& series : lines) {
    for (const auto& point : series.points) highest = std::fmax(highest, point.second);
  }
  const Ticks y_ticks = RoundTicks(highest);
  const auto x_of = [&](double x) { return kLeft + (kRight - kLeft) * x / x_ticks.back().first; };
  const auto y_of = [&](double y) { return kBottom - (kBottom - kTop) * y / y_ticks.back().first; };

  std::string svg;
  for (const auto& [y, label] : y_ticks) {
    svg += fmt::format(R"(<line x1="{0}" x2="{1}" y1="{2:.1f}" y2="{2:.1f}"/>)"
                       R"(<text x="{0}" y="{2:.1f}" dx="-8" dy="4" text-anchor="end">{3}</text>)",
                       kLeft, kRight, y_of(y), label);
  }
  for (const auto& [x, label] : x_ticks) {
    svg += fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{}</text>)", x_of(x),
                       kBottom + 18, label);
  }
  svg += fmt::format(R"(<text x="{}" y="{}" text-anchor="middle">{}</text>)", (kLeft + kRight) / 2,
                     kBottom + 38, x_title);
  std::string key;
  for (size_t i = 0; i < lines.size(); ++i) {
    const char* colour = kColours[i % kColours.size()];
    std::string path;
    char command = 'M';
    for (const auto& [x, y] : lines[i].points) {
      if (!std::isnan(y)) {
        path += fmt::format("{}{:.1f} {:.1f}", command, x_of(x), y_of(y));
        svg += fmt::format(
            R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.5" fill="{}"><title>{}: {}</title></circle>)",
            x_of(x), y_of(y), colour, lines[i].name, FormatFigure(y));
      }
      command = std::isnan(y) ? 'M' : 'L';
    }
    svg +=
        fmt::format(R"(<path d="{}" fill="none" stroke="{}" stroke-width="1.5"/>)", path, colour);
    key += fmt::format(R"(<span class="key"><span style="color:{}">&#9679;</span> {}</span>)",
                       colour, lines[i].name);
  }
  return fmt::format(R"(<section><h2>{0}</h2>{1}<svg viewBox="0 0 540 282" role="img" )"
                     R"(aria-label="{0}">{2}</svg></section>)"
                     "\n",
                     title, key, svg);
}

// One point for each stage, evenly spaced.
std::string SweepCharts(const std::vector<Summary>& stages) {
  const bool open = stages[0].schedule.rate > 0;
  Ticks ticks;
  Series throughput{"successes"};
  Series failures{"failures"};
  std::vector<Series> latency = {{"p50"}, {"p90"}, {"p99"}};
  for (const Summary& stage : stages) {
    const auto x = static_cast<double>(ticks.size());
    ticks.emplace_back(x, StrCat(open ? stage.schedule.rate : stage.schedule.concurrency));
    throughput.points.emplace_back(x, stage.throughput);
    const double seconds = stage.schedule.seconds;
    failures.points.emplace_back(x,
                                 seconds > 0 ? static_cast<double>(stage.errors) / seconds : NAN);
    latency[0].points.emplace_back(x, stage.latency.Percentile(50));
    latency[1].points.emplace_back(x, stage.latency.Percentile(90));
    latency[2].points.emplace_back(x, stage.latency.Percentile(99));
  }
  const char* x_title = open ? "offered calls per second" : "calls in flight";
  return Chart("Calls per second by load", x_title, ticks, {throughput, failures}) +
         Chart("Latency by load, ms", x_title, ticks, latency);
}

// One line for each stage.
std::string StageCharts(const std::vector<Summary>& stages) {
  std::vector<Series> percentiles;
  std::vector<Series> throughput;
  std::vector<Series> median;
  std::vector<Series> tail;
  double seconds = 0;
  for (const Summary& stage : stages) {
    for (auto* lines : {&percentiles, &throughput, &median, &tail}) {
      lines->push_back({Label(stage.schedule)});
    }
    // The axis counts nines, which spreads out the tail.
    for (int tenths = 0; tenths <= 30; ++tenths) {
      const double nines = tenths / 10.0;
      percentiles.back().points.emplace_back(
          nines, stage.latency.Percentile(100 - 100 * std::pow(10, -nines)));
    }
    for (const Interval& interval : stage.timeline) {
      throughput.back().points.emplace_back(interval.end_seconds, interval.throughput);
      median.back().points.emplace_back(interval.end_seconds, interval.p50_ms);
      tail.back().points.emplace_back(interval.end_seconds, interval.p99_ms);
    }
    seconds = std::max(seconds, stage.schedule.seconds);
  }
  const Ticks nines = {{0, "0"}, {std::log10(2), "50"}, {1, "90"}, {2, "99"}, {3, "99.9"}};
  const Ticks time = RoundTicks(seconds);
  return Chart("Latency by percentile, ms", "percentile", nines, percentiles) +
         Chart("Successes per second over time", "seconds", time, throughput) +
         Chart("Median latency over time, ms", "seconds", time, median) +
         Chart("p99 latency over time, ms", "seconds", time, tail);
}

std::string Table(const std::vector<std::vector<std::string>>& rows) {
  std::string html = R"(<div class="scroll"><table>)";
  for (const auto& row : rows) {
    html += "<tr>";
    for (const std::string& cell : row) {
      html += fmt::format("<{0}>{1}</{0}>", &row == rows.data() ? "th" : "td", Escape(cell));
    }
    html += "</tr>\n";
  }
  return html + "</table></div>\n";
}

}  // namespace

std::string ToHtml(const Report& report) {
  std::string body =
      fmt::format("<h1>Load test of {}</h1>\n<p>{}<br>{}</p>\n", Escape(report.model),
                  Escape(Headline(report)), Escape(DescribeServer(report)));
  for (const std::string& failure : report.failures) {
    body += fmt::format("<p class=\"fail\">Failed. {}</p>\n", Escape(failure));
  }
  if (report.failures.empty()) {
    body += report.has_thresholds ? "<p class=\"pass\">Passed. No threshold was missed.</p>\n"
                                  : "<p class=\"note\">No threshold was set.</p>\n";
  }
  body += Table(ToTable(report));
  body +=
      "<p class=\"note\">Latencies are of successful calls, and at a fixed rate count from when "
      "the "
      "call was due. First chunk is the median time to the first result, in ms. Queue and compute "
      "are the server's shares of the mean latency. MB/s counts both directions.</p>\n";
  for (const Summary& stage : report.stages) {
    for (const auto& [status, message] : stage.first_messages) {
      body += fmt::format("<p>{}: {} &times; <b>{}</b>: {}</p>\n", Label(stage.schedule),
                          stage.counts.at(status), status, Escape(message));
    }
  }
  body += "<div class=\"charts\">\n";
  if (report.stages.size() > 1) body += SweepCharts(report.stages);
  body += StageCharts(report.stages) + "</div>\n";
  return fmt::format(
      "<!doctype html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">"
      "<meta name=\"viewport\" content=\"width=device-width\"><title>Load test of {}</title>"
      "<style>{}</style></head>\n<body>\n{}</body></html>\n",
      Escape(report.model), kStyle, body);
}

}  // namespace cuboid::client
