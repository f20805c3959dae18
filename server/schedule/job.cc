#include "server/schedule/job.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <optional>
#include <utility>

#include "kernels/ops/strided_copy/strided_copy.h"
#include "server/schedule/engine.h"
#include "server/schedule/inbox.h"
#include "server/schedule/job_plan.h"
#include "server/schedule/request_kind.h"

namespace cuboid::server {
namespace {

using Buffers = std::vector<std::shared_ptr<Buffer>>;

int64_t BoxBytes(const TensorSpec& tensor, const Box& box) {
  return ElementCount(box.shape) * SizeOf(tensor.type);
}

// Adds its own lifetime to a total.
class Stopwatch {
 public:
  explicit Stopwatch(Clock::duration& total) : total_(total) {}
  ~Stopwatch() { total_ += Clock::now() - start_; }

 private:
  Clock::duration& total_;
  Clock::time_point start_ = Clock::now();
};

class RunningJob final : public Job,
                         public Task,
                         public ChunkSink,
                         public std::enable_shared_from_this<RunningJob> {
 public:
  RunningJob(Engine& engine, JobRequest request, std::shared_ptr<JobObserver> observer)
      : Task(engine.scheduler(), DemandOf(request)),
        engine_(engine),
        quick_key_(QuickRequests::KeyOf(request)),
        request_(std::move(request)),
        observer_(std::move(observer)) {
    for (const JobInput& input : request_.inputs) specs_.push_back(input.spec);
  }

  bool known_quick() const { return engine_.quick_requests().Contains(quick_key_); }

  bool Push(InputChunk chunk) override {
    const int64_t bytes = BoxBytes(specs_[chunk.input], chunk.box);
    // The plan allowed for chunks of the usual size. A larger one is held while it is read, while
    // it waits and while it is unpacked.
    if (bytes > largest_chunk_) {
      if (!engine_.scheduler().TryReserve(*this, 3 * (bytes - largest_chunk_))) {
        Fail(StatusCode::kResourceExhausted, "there is no memory for a chunk of ",
             ReadableBytes(bytes), "; send about 1 MiB in each, or raise --memory-limit");
      }
      largest_chunk_ = bytes;
    }
    const bool has_room = inbox_.Put(std::move(chunk), bytes);
    engine_.scheduler().Wake(*this);
    return has_room;
  }

  void EndInput() override {
    inbox_.End();
    engine_.scheduler().Wake(*this);
  }

  void Cancel(const Error& reason) override { engine_.scheduler().Cancel(*this, reason); }
  Clock::duration time_starved() const override { return inbox_.time_starved(); }

  Next Advance(const Team& team) noexcept override {
    JobResult result;
    try {
      team.CheckCancelled();
      const Next next = Step(team);
      if (next.kind != Next::kSucceeded) return next;
      result.plan = job_.plan;
      if (job_.whole) result.whole = WholeOutputs();
    } catch (const std::exception& error) {
      result.status = *team.cancelled ? cancellation() : AsError(error);
    }
    ReleaseAllButResults();
    times_.queue = time_queued();
    result.times = times_;
    engine_.quick_requests().Observe(quick_key_, result);
    std::exchange(observer_, nullptr)->OnFinished(result);
    return {result.status.code() == StatusCode::kOk ? Next::kSucceeded : Next::kFailed};
  }

  std::byte* Open(int output, const Box& box) override {
    if (!batch_buffer_) batch_buffer_ = engine_.buffers().Borrow(job_.batch_bytes);
    const int64_t bytes = BoxBytes(info().outputs[output].spec, box);
    if (batch_used_ + bytes > job_.batch_bytes) {
      Fail(StatusCode::kInternal, "one step produced more than one message of results");
    }
    std::byte* const data = batch_buffer_->data() + std::exchange(batch_used_, batch_used_ + bytes);
    if (bytes > 0) batch_.push_back({output, box, {data, static_cast<size_t>(bytes)}});
    return data;
  }

 private:
  // Results on their way out. They keep the job, and so its reservation, alive.
  struct HeldResults {
    ~HeldResults() {
      buffers.clear();
      --job->batches_out_;
      job->engine_.scheduler().Wake(*job);
    }
    std::shared_ptr<RunningJob> job;
    Buffers buffers;
  };

  const PlanInfo& info() const { return job_.plan->info(); }
  JobInput& InputOf(int port) { return request_.inputs[job_.request_input[port]]; }

  Next Step(const Team& team) {
    if (!job_.plan) {
      const Stopwatch stopwatch(times_.compute);
      job_ = PlanJob(engine_, request_, team);
      engine_.scheduler().Share(*this, job_.plan.get(), info().resident_bytes);
      // Idle buffers have to make way even if the job then waits.
      if (info().resident_bytes >= kChunkBytes) engine_.FitCaches(0);
      return {Next::kWaitForMemory, job_.bytes};
    }
    if (!job_.whole && !std::exchange(accepted_, true)) Accept();
    if (!execution_) {
      // Many jobs are accepted while one waits for its upload. They take no buffers until they run.
      if (!inbox_.drained() && !TakeChunk()) return {Next::kWaitForWake};
      Start(team);
      return {Next::kContinue};
    }
    if (state_ == Execution::State::kNeedsInput) {
      if (!FeedInline(team) && !FeedChunk(team)) return {Next::kWaitForWake};
      state_ = Execution::State::kRunning;
    }
    if (batches_out_ >= kMaxBatchesOut) return {Next::kWaitForWake};
    {
      const Stopwatch stopwatch(times_.compute);
      state_ = execution_->Step(team);
    }
    if (!batch_.empty()) {
      batch_used_ = 0;
      observer_->OnOutput({std::exchange(batch_, {}), Hold({std::move(batch_buffer_)})});
    }
    return {state_ == Execution::State::kDone ? Next::kSucceeded : Next::kContinue};
  }

  void Start(const Team& team) {
    engine_.FitCaches(job_.bytes - request_.message_bytes);
    Bindings bindings = {&engine_.buffers(), &engine_.weights()};
    if (job_.whole) {
      for (int port = 0; port < std::ssize(info().inputs); ++port) {
        JobInput& input = InputOf(port);
        std::byte* const data = inputs_.emplace_back(Borrow(input.spec))->data();
        UnpackTimed(team, std::exchange(input.unpack, nullptr), data);
        bindings.inputs.push_back(data);
      }
      for (const Port& port : info().outputs) {
        bindings.outputs.push_back(outputs_.emplace_back(Borrow(port.spec))->data());
      }
    } else {
      bindings.sink = this;
    }
    {
      const Stopwatch stopwatch(times_.compute);
      execution_ = job_.plan->Start(std::move(bindings));
    }
    engine_.FitCaches(0);
  }

  void Accept() {
    Uploads uploads;
    int64_t bytes = 0;
    for (const int port : info().upload_order) {
      const JobInput& input = InputOf(port);
      if (input.spec.bytes() == 0) continue;
      if (input.unpack) {
        inline_ports_.push_back(port);
      } else {
        uploads.emplace_back(job_.request_input[port], &info().inputs[port]);
        bytes += input.spec.bytes();
      }
    }
    inbox_.Expect(bytes);
    observer_->OnAccepted(info(), uploads);
    if (bytes > 0) observer_->OnInputWanted();
  }

  // Feeds an input that came with the request: whole, unless the plan takes it only box by box.
  bool FeedInline(const Team& team) {
    if (inline_ports_.empty()) return false;
    const int port = inline_ports_.front();
    const bool in_boxes = info().order_required && port == info().upload_order.back();
    if (in_boxes && (next_chunk_ || !inbox_.drained())) return false;
    JobInput& input = InputOf(port);
    if (input.unpack) {
      inputs_ = {Borrow(input.spec)};
      UnpackTimed(team, std::exchange(input.unpack, nullptr), inputs_[0]->data());
    }
    const Stopwatch stopwatch(times_.compute);
    if (!in_boxes) {
      inline_ports_.pop_front();
      execution_->Feed(team, port, WholeBox(input.spec.shape), inputs_[0]->data());
      return true;
    }
    const Port& wanted = info().inputs[port];
    const BoxGrid grid(input.spec.shape, wanted.box_shape, wanted.axis_order);
    const Box box = grid[next_inline_box_++];
    if (next_inline_box_ == grid.size()) inline_ports_.pop_front();
    const StridedCopy cut = {SizeOf(input.spec.type), box.shape, DenseStrides(input.spec.shape),
                             DenseStrides(box.shape)};
    const std::byte* source = inputs_[0]->data();
    for (size_t axis = 0; axis < box.offset.size(); ++axis) {
      source += box.offset[axis] * cut.source_strides[axis] * cut.element_size;
    }
    std::byte* const data = Staging(BoxBytes(input.spec, box));
    Copy(engine_.machine(), team, cut, source, data);
    execution_->Feed(team, port, box, data);
    return true;
  }

  // Returns whether there is a next chunk.
  bool TakeChunk() {
    if (next_chunk_) return true;
    Inbox::Taken taken = inbox_.Take();
    if (taken.wants_more) observer_->OnInputWanted();
    if (taken.chunk) next_chunk_ = std::make_unique<InputChunk>(std::move(*taken.chunk));
    return next_chunk_ != nullptr;
  }

  bool FeedChunk(const Team& team) {
    if (!TakeChunk()) return false;
    const InputChunk chunk = std::move(*next_chunk_);
    next_chunk_.reset();
    std::byte* const data = Staging(BoxBytes(specs_[chunk.input], chunk.box));
    UnpackTimed(team, chunk.unpack, data);
    const auto& inputs = job_.request_input;
    const auto port = std::find(inputs.begin(), inputs.end(), chunk.input) - inputs.begin();
    const Stopwatch stopwatch(times_.compute);
    execution_->Feed(team, static_cast<int>(port), chunk.box, data);
    return true;
  }

  void UnpackTimed(const Team& team, const Unpack& unpack, std::byte* target) {
    const Stopwatch stopwatch(times_.unpack);
    unpack(team, target);
  }

  std::shared_ptr<Buffer> Borrow(const TensorSpec& spec) {
    return engine_.buffers().Borrow(spec.bytes());
  }

  std::byte* Staging(int64_t bytes) {
    if (!staging_ || staging_->size() < bytes) {
      staging_.reset();
      staging_ = engine_.buffers().Borrow(bytes);
    }
    return staging_->data();
  }

  std::shared_ptr<const void> Hold(Buffers buffers) {
    auto held = std::make_shared<HeldResults>();
    held->job = shared_from_this();
    held->buffers = std::move(buffers);
    ++batches_out_;
    return held;
  }

  OutputBatch WholeOutputs() {
    OutputBatch batch;
    for (int i = 0; i < std::ssize(outputs_); ++i) {
      const TensorSpec& spec = info().outputs[i].spec;
      batch.pieces.push_back(
          {i, WholeBox(spec.shape), {outputs_[i]->data(), static_cast<size_t>(spec.bytes())}});
    }
    batch.memory = Hold(std::move(outputs_));
    return batch;
  }

  void ReleaseAllButResults() {
    execution_.reset();
    inbox_.Discard();
    next_chunk_.reset();
    inputs_.clear();
    outputs_.clear();
    staging_.reset();
    batch_buffer_.reset();
    job_.plan.reset();
    request_ = {};
    engine_.scheduler().KeepOnly(*this, batches_out_ > 0 ? job_.result_bytes : 0);
  }

  Engine& engine_;
  const size_t quick_key_;
  std::vector<TensorSpec> specs_;
  Inbox inbox_;
  std::atomic<int> batches_out_ = 0;
  int64_t largest_chunk_ = kChunkBytes;  // Belongs to whoever pushes.

  // The rest belongs to the worker whose turn it is.
  JobRequest request_;
  std::shared_ptr<JobObserver> observer_;
  JobPlan job_;
  JobTimes times_;
  bool accepted_ = false;
  std::unique_ptr<InputChunk> next_chunk_;
  Buffers inputs_;
  Buffers outputs_;
  std::shared_ptr<Buffer> staging_;
  std::deque<int> inline_ports_;
  int64_t next_inline_box_ = 0;
  std::vector<OutputBatch::Piece> batch_;
  std::shared_ptr<Buffer> batch_buffer_;
  int64_t batch_used_ = 0;
  std::unique_ptr<Execution> execution_;
  Execution::State state_ = Execution::State::kRunning;
};

}  // namespace

std::shared_ptr<Job> Job::Submit(Engine& engine, JobRequest request,
                                 std::shared_ptr<JobObserver> observer) {
  // While the job waits, its client may already send as much as flow control lets through.
  int64_t ahead = 0;
  for (const JobInput& input : request.inputs) {
    if (!input.unpack) ahead = std::min(ahead + input.spec.bytes(), kReadAheadBytes);
  }
  const int64_t held_bytes = request.message_bytes + ahead;
  auto job = std::make_shared<RunningJob>(engine, std::move(request), std::move(observer));
  engine.scheduler().Submit(job, held_bytes, job->known_quick());
  return job;
}

}  // namespace cuboid::server
