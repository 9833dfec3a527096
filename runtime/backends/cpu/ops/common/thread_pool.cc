#include "common/thread_pool.h"

#include <pthread.h>

#include <chrono>
#include <new>
#include <stdexcept>

namespace {

// Longer than the pause between two steps, so that members sleep only when the engine does.
constexpr std::chrono::milliseconds kAwakeWhenIdle{2};
// A longer wait is for something slow, and then another process may need the core.
constexpr int kSpinsBeforeYielding = 1024;

thread_local int next_members = 1;
thread_local std::weak_ptr<Team> newest;

void pause(int spins) {
  if (spins >= kSpinsBeforeYielding) return std::this_thread::yield();
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

void Team::size_next(int members) {
  next_members = members;
  newest.reset();
}

std::shared_ptr<Team> Team::of_new_kernel() {
  std::shared_ptr<Team> team = newest.lock();
  if (!team) newest = team = std::make_shared<Team>(next_members);
  return team;
}

Team::Team(int members) : shares_(members), first_members_lookahead_(matrices_, 0, members) {
  try {
    for (int member = 1; member < members; ++member) threads_.emplace_back(&Team::serve, this, member);
  } catch (...) {
    disband();
    throw;
  }
}

Team::~Team() { disband(); }

int Team::add_matrix(const MatrixBytes& matrix) {
  matrices_.push_back(matrix);
  return matrices_.size() - 1;
}

void Team::run(const Loop& loop, int64_t count) {
  if (count > UINT32_MAX) throw std::length_error("a loop has too many tasks");
  const std::lock_guard one_loop_at_a_time(loop_mutex_);
  unfinished_.store(count, std::memory_order_relaxed);
  for (int member = members() - 1; member >= 0; --member) {
    shares_[member].loop = loop;
    const Range range{uint32_t(count * member / members()), uint32_t(count * (member + 1) / members())};
    shares_[member].left.store(range, std::memory_order_release);
  }
  // A member that is just falling asleep misses this loop, and the others do its share.
  if (has_sleepers_.load(std::memory_order_relaxed)) wake();
  work(0, first_members_lookahead_);
  for (int spins = 0; unfinished_.load(std::memory_order_acquire) > 0;) {
    if (!first_members_lookahead_.advance()) pause(spins = std::min(spins + 1, kSpinsBeforeYielding));
  }
  if (out_of_memory_.load(std::memory_order_relaxed) && out_of_memory_.exchange(false)) throw std::bad_alloc();
}

void Team::work(int member, Lookahead& lookahead) {
  int64_t done = 0;
  int matrix = kNoMatrix;
  for (int turn = 0; turn < members(); ++turn) {
    Share& share = shares_[(member + turn) % members()];
    for (Range left = share.left.load(std::memory_order_relaxed); !left.empty();) {
      // Its owner takes tasks from the front, and a helper a run from the back, so both read memory in order.
      const uint32_t cut = turn == 0 ? left.begin + 1 : left.end - simd::ceil_div(left.end - left.begin, members() + 1);
      const Range front{left.begin, cut}, back{cut, left.end};
      if (!share.left.compare_exchange_weak(left, turn == 0 ? back : front, std::memory_order_acquire)) continue;
      const Range taken = turn == 0 ? front : back;
      const Loop loop = share.loop;
      try {
        for (int64_t index = taken.begin; index < taken.end; ++index) loop.call(loop.task, index);
      } catch (const std::bad_alloc&) {
        out_of_memory_ = true;
      }
      done += taken.end - taken.begin;
      matrix = loop.matrix;
      left = share.left.load(std::memory_order_relaxed);
    }
  }
  if (done > 0) unfinished_.fetch_sub(done, std::memory_order_release);
  if (matrix != kNoMatrix) lookahead.move_past(matrix);
}

void Team::serve(int member) {
  using Clock = std::chrono::steady_clock;
#if defined(__linux__)
  pthread_setname_np(pthread_self(), "enginebox-team");
#endif
  Lookahead lookahead(matrices_, member, members());
  Clock::time_point bedtime;
  for (int spins = 0; !disbanded_.load(std::memory_order_relaxed);) {
    if (!shares_[member].left.load(std::memory_order_relaxed).empty()) {
      work(member, lookahead);
      spins = 0;
    } else if (!lookahead.advance()) {
      pause(spins++);
      if (spins == kSpinsBeforeYielding) bedtime = Clock::now() + kAwakeWhenIdle;
      if (spins > kSpinsBeforeYielding && Clock::now() > bedtime) sleep(), spins = 0;
    }
  }
}

void Team::sleep() {
  std::unique_lock lock(sleep_mutex_);
  has_sleepers_ = true;
  woken_.wait(lock, [this, before = wakings_] { return wakings_ != before || disbanded_; });
}

void Team::wake() {
  {
    const std::lock_guard lock(sleep_mutex_);
    has_sleepers_ = false;
    ++wakings_;
  }
  woken_.notify_all();
}

void Team::disband() {
  disbanded_ = true;
  wake();
  for (std::thread& thread : threads_) thread.join();
}
