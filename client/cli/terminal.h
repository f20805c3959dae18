// What the command line shows while it works, and how it hears Ctrl-C.
#pragma once

#include <chrono>
#include <functional>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

namespace cuboid::client {

// Replaces control characters, so that others' text stays one inert line.
std::string Printable(std::string text);

// "1.5 MB", "2:05".
std::string FormatBytes(double bytes);
std::string FormatSeconds(double seconds);

double SecondsSince(std::chrono::steady_clock::time_point start);

// Aligns the cells in columns, the first `left_columns` of them to the left.
std::string FormatTable(const std::vector<std::vector<std::string>>& rows, size_t left_columns);

// If standard error is a terminal, redraws one line there from another thread, and clears it last.
class StatusLine {
 public:
  explicit StatusLine(std::function<std::string()> text);

 private:
  std::jthread thread_;
};

// Call first. If a standard stream is closed, no file or socket can then take its number.
void HoldStandardStreams();
// Throws if any of what was printed could not be written, as on a full disk.
void FlushStandardOutput();

// Call before any other thread starts. SIGINT, SIGTERM or SIGHUP then requests a stop. If the
// program is still running two seconds later, or a second signal comes, it ends at once. Either
// way no unfinished output file is left.
void WatchSignals();
std::stop_token Interruption();
// Ends the process as the signal would have, if there was one.
void ExitIfInterrupted();

}  // namespace cuboid::client
