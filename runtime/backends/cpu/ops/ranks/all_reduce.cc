// AllReduce(x) = the sum of x over the ranks, which are processes that share one piece of memory.
//
// In each round, every rank posts a part of x in a buffer of its own, waits for the others, and adds up all buffers in
// the order of the ranks. So all get the same bits, whatever the batch. Rounds alternate between two sets of buffers,
// which lets a rank post the next part while a slower one still reads the last.
#include "ranks/all_reduce.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <climits>

#include "common/ort.h"
#include "common/thread_pool.h"

namespace {

constexpr int64_t kRoundFloats = 256 << 10;
constexpr int64_t kTaskFloats = 8 << 10;

// Waking takes tens of microseconds, which is little only beside a wait that is already this long.
constexpr std::chrono::milliseconds kAwakeWhileWaiting{2};
// How often a sleeping rank looks whether the step was given up.
constexpr timespec kNap{0, 50'000'000};

// The shared memory starts as zeros. It holds a Header, and then a Mailbox for each rank.
struct Header {
  // runtime/backends/cpu/shared_memory.py sets this first byte.
  alignas(128) std::atomic<bool> is_abandoned;
  alignas(128) std::atomic<uint32_t> arrivals;
  std::atomic<uint32_t> sleepers;
};

struct Mailbox {
  struct Part {
    alignas(128) int64_t remaining;  // from this part to the end of x
    alignas(128) float values[kRoundFloats];
  };
  alignas(128) uint32_t rounds;
  Part parts[2];
};

thread_local ranks::Membership next_membership;

class AllReduce {
 public:
  static constexpr const char* kName = "AllReduce";
  static constexpr ort::Input kInputs[] = {{ort::kFloat32}};

  explicit AllReduce(const ort::Node&)
      : header_(static_cast<Header*>(next_membership.memory)),
        rank_(next_membership.rank),
        ranks_(next_membership.ranks) {
    ort::require(header_, "the graph is one rank's, and cannot run without the others");
  }

  void compute(const ort::Context& context) const {
    const ort::Tensor x = context.input(0);
    ort::require(x.rank == 2, "x must be a matrix");
    float* sum = context.output(x.shape[0], x.shape[1]);
    const int64_t count = x.shape[0] * x.shape[1];
    for (int64_t start = 0; start < count; start += kRoundFloats) {
      reduce_part(x.as<float>() + start, sum + start, count - start);
    }
  }

 private:
  Mailbox& mailbox(int rank) const { return reinterpret_cast<Mailbox*>(header_ + 1)[rank]; }

  void reduce_part(const float* x, float* sum, int64_t remaining) const {
    const uint32_t round = ++mailbox(rank_).rounds;
    const auto part = [this, round](int rank) -> Mailbox::Part& { return mailbox(rank).parts[round % 2]; };
    const int64_t count = std::min(remaining, kRoundFloats);

    part(rank_).remaining = remaining;
    in_tasks(count, [=](int64_t begin, int64_t end) { std::copy(x + begin, x + end, part(rank_).values + begin); });
    meet(round);
    for (int rank = 0; rank < ranks_; ++rank) {
      ort::require(part(rank).remaining == remaining, "the ranks are out of step");
    }
    in_tasks(count, [=](int64_t begin, int64_t end) {
      for (int rank = 1; rank < ranks_; ++rank) {
        const float *so_far = rank == 1 ? part(0).values : sum, *term = part(rank).values;
        int64_t at = begin;
        for (; at + simd::kLanes <= end; at += simd::kLanes) {
          simd::store(sum + at, simd::load(so_far + at) + simd::load(term + at));
        }
        for (; at < end; ++at) sum[at] = so_far[at] + term[at];
      }
    });
  }

  template <class Body>
  void in_tasks(int64_t count, const Body& body) const {
    threads_->for_each(simd::ceil_div(count, kTaskFloats),
                       [&](int64_t task) { body(task * kTaskFloats, std::min(count, (task + 1) * kTaskFloats)); });
  }

  // Returns once every rank has posted its part of this round. The counter only grows, and may wrap around.
  void meet(uint32_t round) const {
    using Clock = std::chrono::steady_clock;
    const uint32_t all_here = round * uint32_t(ranks_);
    uint32_t seen = header_->arrivals.fetch_add(1) + 1;
    if (seen == all_here && header_->sleepers > 0) futex(FUTEX_WAKE, INT_MAX, nullptr);

    const Clock::time_point sleep_at = Clock::now() + kAwakeWhileWaiting;
    for (int spins = 0; int32_t(seen - all_here) < 0; seen = header_->arrivals) {
      if (header_->is_abandoned) throw std::runtime_error("the step was given up");
      if (Clock::now() < sleep_at) {
        threads_->idle(spins);
      } else {
        ++header_->sleepers;
        futex(FUTEX_WAIT, seen, &kNap);
        --header_->sleepers;
      }
    }
  }

  void futex(int operation, uint32_t value, const timespec* timeout) const {
    syscall(SYS_futex, &header_->arrivals, operation, value, timeout, nullptr, 0);
  }

  Header* const header_;
  const int rank_, ranks_;
  std::shared_ptr<ThreadPool> threads_ = ThreadPool::for_new_kernel();
};

}  // namespace

int64_t ranks::shared_bytes(int ranks) { return sizeof(Header) + ranks * sizeof(Mailbox); }

void ranks::set_next_membership(const Membership& membership) { next_membership = membership; }

const ort::CustomOp* all_reduce_op() { return ort::describe<AllReduce>(); }
