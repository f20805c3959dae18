// One HTTP/1.1 connection: it reads requests one after another, makes a call of each, and writes
// their replies. It never blocks, and reads no body that a call has not asked for.
#pragma once

// Boost 1.74's Asio needs this first.
// clang-format off
#include <utility>
// clang-format on

#include <array>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ssl/context.hpp>
#include <boost/asio/ssl/stream.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/http/buffer_body.hpp>
#include <boost/beast/http/parser.hpp>
#include <deque>
#include <functional>
#include <memory>
#include <set>

#include "server/rpc/http/http_call.h"

namespace cuboid::server {

class Session;

// What the sessions of one thread share.
struct SessionHome {
  Reception& reception;
  const Service& methods;
  // Null without TLS.
  boost::asio::ssl::context* tls;
  // Asks for calls of Session::Tick, until no session wants more.
  std::function<void()> want_ticks;

  boost::asio::io_context io{1};
  std::set<std::shared_ptr<Session>> sessions;
  // For bytes that nobody reads.
  std::array<char, 256 << 10> waste;
};

// All but Post belongs to its home's thread.
class Session final : public HttpLink, public std::enable_shared_from_this<Session> {
 public:
  // Takes over the socket.
  Session(SessionHome& home, int socket, std::shared_ptr<Connection> connection);

  void Start();
  // Ends what has stalled. Returns false if the connection is idle.
  bool Tick(Clock::duration patience);
  // Refuses its call, and closes once any reply has left.
  void Stop(const Error& reason);

  void Post(std::function<void()> action) override;
  void ReadBody() override;
  void Send(const ReplyHead& head, Rope piece, bool is_last) override;
  void SendMore(Rope piece, bool is_last) override;
  void Close() override;

 private:
  using ErrorCode = boost::system::error_code;
  using Completion = std::function<void(ErrorCode, size_t)>;
  using Socket = boost::asio::ip::tcp::socket;
  // In the fourth, the client may still be sending a body that has been refused.
  enum class Phase { kHead, kBody, kAnswer, kLinger, kClosed };

  // The state of one request and its reply.
  struct Exchange {
    boost::beast::http::request_parser<boost::beast::http::buffer_body> parser;
    int64_t head_bytes = 0;
    // Of a body with a length.
    int64_t missing_bytes = 0;
    bool has_read_body = false;
    bool keeps_alive = false;
    bool is_replying = false;
    bool replies_in_chunks = false;
    bool has_sent_last = false;
  };

  void Pump();
  void ParseHead();
  void StartCall();
  void TakeBody();
  void TakeChunks(std::span<std::byte> room);
  void ReadMore();
  void Refuse(const Error& reason, int http_status);

  void Enqueue(std::string prefix, Rope piece);
  void WriteMore();
  void OnDrained();
  void EndCall();
  void Discard();

  void NoteBytes(size_t count);
  void NoteProgress();

  SessionHome& home_;
  const std::shared_ptr<Connection> connection_;
  const Clock::time_point opened_ = Clock::now();
  Socket socket_;
  std::unique_ptr<boost::asio::ssl::stream<Socket&>> tls_;
  boost::asio::steady_timer deadline_timer_;

  Phase phase_ = Phase::kHead;
  std::unique_ptr<Exchange> exchange_;  // From a request's first byte.
  std::shared_ptr<HttpCall> call_;
  bool is_stopping_ = false;

  // The unparsed bytes lie between the two offsets. A head has to fit.
  std::array<char, 16 << 10> input_;
  size_t input_begin_ = 0;
  size_t input_end_ = 0;
  bool is_reading_ = false;
  std::deque<Rope> output_;  // The first is being written.

  // When the client last moved a useful number of bytes, or was last waited for no longer.
  Clock::time_point progress_at_;
  int64_t bytes_since_progress_ = 0;
  Clock::time_point linger_end_;
};

}  // namespace cuboid::server
