#include "client/cli/terminal.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <mutex>
#include <utility>

#include "client/formats/file.h"
#include "kernels/base/status.h"

namespace cuboid::client {
namespace {

constexpr const char* kClearLine = "\r\033[K";

std::atomic<int> received_signal = 0;

std::stop_source& InterruptionSource() {
  static std::stop_source source;
  return source;
}

size_t TerminalColumns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

// The kernel raises this in the thread that touches a mapped page which is no longer there.
void OnBusError(int /*signal*/) {
  constexpr std::string_view kMessage =
      "cuboid: a file shrank or its disk failed while it was in use; run the command again\n";
  PendingFile::RemoveAll();  // Its lock is never held while mapped bytes are touched.
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  _exit(1);
}

}  // namespace

std::string Printable(std::string text) {
  std::replace_if(
      text.begin(), text.end(), [](unsigned char c) { return c < ' ' || c == 0x7f; }, ' ');
  return text;
}

std::string FormatBytes(double bytes) {
  if (bytes < 1e3) return fmt::format("{:.0f} B", bytes);
  if (bytes < 1e6) return fmt::format("{:.1f} kB", bytes / 1e3);
  if (bytes < 1e9) return fmt::format("{:.1f} MB", bytes / 1e6);
  return fmt::format("{:.2f} GB", bytes / 1e9);
}

std::string FormatSeconds(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

double SecondsSince(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

std::string FormatTable(const std::vector<std::vector<std::string>>& rows, size_t left_columns) {
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string table;
  for (const auto& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - row[i].size(), ' ');
      line += i < left_columns ? row[i] + padding : padding + row[i];
      line += "  ";
    }
    table += Printable(line.substr(0, line.find_last_not_of(' ') + 1)) + '\n';
  }
  return table;
}

StatusLine::StatusLine(std::function<std::string()> text) {
  if (isatty(STDERR_FILENO) == 0) return;
  thread_ = std::jthread([text = std::move(text)](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any wake;
    while (!stop.stop_requested()) {
      std::fputs((kClearLine + text().substr(0, TerminalColumns() - 1)).c_str(), stderr);
      wake.wait_for(lock, stop, std::chrono::milliseconds(100), [] { return false; });
    }
    std::fputs(kClearLine, stderr);
  });
}

void HoldStandardStreams() {
  // Each opening takes the lowest free number. Read-only, so that writing to it still fails.
  int descriptor = 0;
  while (descriptor >= 0 && descriptor <= STDERR_FILENO) descriptor = open("/dev/null", O_RDONLY);
  if (descriptor >= 0) close(descriptor);
}

void FlushStandardOutput() {
  if (std::fflush(stdout) != 0) FailOnFile("write", "the standard output");
  if (std::ferror(stdout) != 0) {
    Fail(StatusCode::kFailedPrecondition, "cannot write the standard output");
  }
}

void WatchSignals() {
  std::signal(SIGBUS, OnBusError);
  std::signal(SIGXFSZ, SIG_IGN);  // Past a file size limit, let the write fail.
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  // Blocking SIGHUP would undo nohup.
  if (struct sigaction hangup = {};
      sigaction(SIGHUP, nullptr, &hangup) == 0 && hangup.sa_handler != SIG_IGN) {
    sigaddset(&signals, SIGHUP);
  }
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::thread([signals, source = InterruptionSource()]() mutable {
    int signal = 0;
    sigwait(&signals, &signal);
    received_signal = signal;
    source.request_stop();
    const timespec patience{.tv_sec = 2};
    sigtimedwait(&signals, nullptr, &patience);
    ExitIfInterrupted();
  }).detach();
}

std::stop_token Interruption() { return InterruptionSource().get_token(); }

void ExitIfInterrupted() {
  const int signal = received_signal;
  if (signal == 0) return;
  PendingFile::RemoveAll();
  std::fflush(stdout);
  std::fputs("cuboid: interrupted\n", stderr);
  // Dying by the signal tells a calling shell to stop its loop too.
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, signal);
  std::signal(signal, SIG_DFL);
  pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
  std::raise(signal);
  _exit(128 + signal);  // Process 1 of a container survives its own signals.
}

}  // namespace cuboid::client
