// A work-stealing thread pool for the parallel loops of one ONNX Runtime session.
//
// Decoding at a small batch size is limited by memory bandwidth, and memory would sit idle between two loops, while one
// thread runs ONNX Runtime or Python. So a worker with nothing to do prefetches the weights that it will need next.
// ONNX Runtime's own thread pool has no way to do that.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "common/weight_prefetcher.h"

class ThreadPool {
 public:
  static constexpr int kNoMatrix = -1;

  // The kernels that this thread makes from now on share a new pool of this size. The thread that runs a loop takes
  // part in it as worker 0, so a pool of one starts no thread.
  static void set_next_size(int workers);
  static std::shared_ptr<ThreadPool> for_new_kernel();

  explicit ThreadPool(int workers);
  ~ThreadPool();

  int workers() const { return shares_.size(); }

  // Registers a weight matrix for prefetching, and returns its number. Call it before any loop, and in the order in
  // which a step uses the matrices.
  int add_matrix(const MatrixBytes& matrix);

  // Runs task(0) ... task(count - 1). Each worker starts on an even share of them, in order, and then steals from the
  // others. A task may throw nothing but bad_alloc. A loop that reads a matrix gives its number, so that the workers
  // know which matrix to prefetch afterwards.
  template <class Task>
  void for_each(int64_t count, const Task& task, int matrix = kNoMatrix) {
#if defined(PRINT_TASK_COUNTS)  // for benchmarks/task_counts.py
    std::printf("%ld %s\n", count, __PRETTY_FUNCTION__);
    std::fflush(stdout);
#endif
    if (count == 1) return task(0);
    run({[](const void* self, int64_t index) { (*static_cast<const Task*>(self))(index); }, &task, matrix}, count);
  }

  // One short pause of the thread that runs the loops, while it waits for something else. `spins` starts at 0.
  void idle(int& spins);

 private:
  struct Loop {
    void (*call)(const void* task, int64_t index);
    const void* task;
    int matrix;
  };
  struct alignas(8) Range {
    uint32_t begin, end;

    bool empty() const { return begin == end; }
  };
  // One worker's tasks. A thread may read `loop` only after it has taken tasks from `left`: the loop cannot end, and be
  // replaced by the next one, until those are done.
  struct alignas(128) Share {
    std::atomic<Range> left{Range{}};
    Loop loop;
  };

  void run(const Loop& loop, int64_t count);
  void work(int worker, WeightPrefetcher& prefetcher);
  void serve(int worker);
  void sleep();
  void wake();
  void stop();

  std::vector<Share> shares_;
  std::vector<MatrixBytes> matrices_;
  std::vector<std::thread> threads_;
  std::atomic<bool> stopping_{false};

  alignas(128) std::atomic<int64_t> unfinished_{0};
  std::atomic<bool> out_of_memory_{false};

  alignas(128) std::mutex loop_mutex_;
  WeightPrefetcher callers_prefetcher_;
  std::atomic<bool> has_sleepers_{false};
  std::mutex sleep_mutex_;
  std::condition_variable woken_;
  uint64_t wakings_ = 0;
};
