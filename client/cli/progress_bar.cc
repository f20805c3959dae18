#include "client/cli/progress_bar.h"

#include <fmt/core.h>

#include <algorithm>

#include "client/cli/terminal.h"

namespace cuboid::client {

void ProgressBar::Count::Set(int64_t new_done, int64_t new_total) {
  const bool call_started_over = new_done < done;
  if (done == 0 || call_started_over) {
    first_done = new_done;
    first_time = Clock::now();
  }
  done = new_done;
  total = new_total;
}

std::string ProgressBar::Count::Bar(const std::string& amount, const std::string& elapsed) const {
  constexpr int kWidth = 24;
  const double share = std::clamp(static_cast<double>(done) / static_cast<double>(total), 0.0, 1.0);
  const double rate = static_cast<double>(done - first_done) / SecondsSince(first_time);
  const std::string left =
      rate > 0 ? ", " + FormatSeconds(static_cast<double>(total - done) / rate) + " left" : "";
  return fmt::format("[{:<{}}] {:3.0f}%  {}  {}{}",
                     std::string(static_cast<size_t>(kWidth * share), '#'), kWidth, 100 * share,
                     amount, elapsed, left);
}

void ProgressBar::Update(const Progress& progress) {
  const std::scoped_lock lock(mutex_);
  sent_.Set(progress.sent_bytes, progress.input_bytes);
  received_.Set(progress.received_bytes, progress.output_bytes);
}

void ProgressBar::UpdateWindows(int64_t done, int64_t total) {
  const std::scoped_lock lock(mutex_);
  windows_.Set(done, total);
}

std::string ProgressBar::Text() const {
  const std::scoped_lock lock(mutex_);
  const std::string elapsed = FormatSeconds(SecondsSince(start_));
  const auto bytes = [](const Count& count) {
    return FormatBytes(static_cast<double>(count.done));
  };
  if (received_.total == 0) return "waiting for the server  " + elapsed;
  // Windows measure the work best, and then results. Without either there is only the upload.
  if (windows_.done < windows_.total) {
    return windows_.Bar(StrCat(windows_.done, " of ", windows_.total, " windows"), elapsed);
  }
  if (received_.done > 0) return received_.Bar(bytes(received_) + " received", elapsed);
  if (sent_.done < sent_.total) return sent_.Bar(bytes(sent_) + " sent", elapsed);
  return "computing  " + elapsed;
}

}  // namespace cuboid::client
