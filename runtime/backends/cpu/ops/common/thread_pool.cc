#include "common/thread_pool.h"

#include <pthread.h>

#include <chrono>
#include <new>
#include <stdexcept>

namespace {

// Longer than the pause between two steps, so that workers sleep only when the engine does.
constexpr std::chrono::milliseconds kAwakeWhenIdle{2};
// After this many spins the wait is for something slow, and another process may need the core.
constexpr int kSpinsBeforeYielding = 1024;

thread_local int next_size = 1;
thread_local std::weak_ptr<ThreadPool> newest;

void pause(int spins) {
  if (spins >= kSpinsBeforeYielding) return std::this_thread::yield();
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

void ThreadPool::set_next_size(int workers) {
  next_size = workers;
  newest.reset();
}

std::shared_ptr<ThreadPool> ThreadPool::for_new_kernel() {
  std::shared_ptr<ThreadPool> pool = newest.lock();
  if (!pool) newest = pool = std::make_shared<ThreadPool>(next_size);
  return pool;
}

ThreadPool::ThreadPool(int workers) : shares_(workers), callers_prefetcher_(matrices_, 0, workers) {
  try {
    for (int worker = 1; worker < workers; ++worker) threads_.emplace_back(&ThreadPool::serve, this, worker);
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

int ThreadPool::add_matrix(const MatrixBytes& matrix) {
  matrices_.push_back(matrix);
  return matrices_.size() - 1;
}

void ThreadPool::run(const Loop& loop, int64_t count) {
  if (count > UINT32_MAX) throw std::length_error("a loop has too many tasks");
  const std::lock_guard one_loop_at_a_time(loop_mutex_);
  unfinished_.store(count, std::memory_order_relaxed);
  for (int worker = workers() - 1; worker >= 0; --worker) {
    shares_[worker].loop = loop;
    const Range range{uint32_t(count * worker / workers()), uint32_t(count * (worker + 1) / workers())};
    shares_[worker].left.store(range, std::memory_order_release);
  }
  // A worker that is just falling asleep misses this loop, and the others do its share.
  if (has_sleepers_.load(std::memory_order_relaxed)) wake();
  work(0, callers_prefetcher_);
  for (int spins = 0; unfinished_.load(std::memory_order_acquire) > 0;) idle(spins);
  if (out_of_memory_.load(std::memory_order_relaxed) && out_of_memory_.exchange(false)) throw std::bad_alloc();
}

void ThreadPool::idle(int& spins) {
  if (!callers_prefetcher_.advance()) pause(spins = std::min(spins + 1, kSpinsBeforeYielding));
}

void ThreadPool::work(int worker, WeightPrefetcher& prefetcher) {
  int64_t done = 0;
  int matrix = kNoMatrix;
  for (int turn = 0; turn < workers(); ++turn) {
    Share& share = shares_[(worker + turn) % workers()];
    for (Range left = share.left.load(std::memory_order_relaxed); !left.empty();) {
      // The owner takes one task from the front, and a thief several from the back, so both read memory in order.
      const uint32_t cut = turn == 0 ? left.begin + 1 : left.end - simd::ceil_div(left.end - left.begin, workers() + 1);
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
  if (matrix != kNoMatrix) prefetcher.move_past(matrix);
}

void ThreadPool::serve(int worker) {
  using Clock = std::chrono::steady_clock;
#if defined(__linux__)
  pthread_setname_np(pthread_self(), "enginebox-team");
#endif
  WeightPrefetcher prefetcher(matrices_, worker, workers());
  Clock::time_point sleep_at;
  for (int spins = 0; !stopping_.load(std::memory_order_relaxed);) {
    if (!shares_[worker].left.load(std::memory_order_relaxed).empty()) {
      work(worker, prefetcher);
      spins = 0;
    } else if (!prefetcher.advance()) {
      pause(spins++);
      if (spins == kSpinsBeforeYielding) sleep_at = Clock::now() + kAwakeWhenIdle;
      if (spins > kSpinsBeforeYielding && Clock::now() > sleep_at) sleep(), spins = 0;
    }
  }
}

void ThreadPool::sleep() {
  std::unique_lock lock(sleep_mutex_);
  has_sleepers_ = true;
  woken_.wait(lock, [this, before = wakings_] { return wakings_ != before || stopping_; });
}

void ThreadPool::wake() {
  {
    const std::lock_guard lock(sleep_mutex_);
    has_sleepers_ = false;
    ++wakings_;
  }
  woken_.notify_all();
}

void ThreadPool::stop() {
  stopping_ = true;
  wake();
  for (std::thread& thread : threads_) thread.join();
}
