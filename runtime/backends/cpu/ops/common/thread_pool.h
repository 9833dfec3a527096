// The threads that share a session's loops.
//
// One stream of tokens is limited by memory, which would idle between loops, while one thread runs ONNX Runtime
// or Python. So a member with nothing to do fetches the weights that it will need next. ONNX Runtime's own
// threads have no way to do that.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "common/weight_prefetcher.h"

class Team {
 public:
  // Kernels that this thread makes from now on share a new team. The thread that runs them is one of its members.
  static void size_next(int members);
  static std::shared_ptr<Team> of_new_kernel();

  explicit Team(int members);
  ~Team();

  // To be called in the order in which the matrices are used, and before any loop. Returns the matrix's number.
  int add_matrix(const MatrixBytes& matrix);

  // Runs task(0) ... task(count - 1). Each member starts on an even share of them, in order, and then helps the
  // others. A task may throw nothing but bad_alloc. A loop that reads a matrix gives its number.
  template <class Task>
  void for_each(int64_t count, const Task& task, int matrix = kNoMatrix) {
    if (count == 1) return task(0);
    run({[](const void* self, int64_t index) { (*static_cast<const Task*>(self))(index); }, &task, matrix}, count);
  }

 private:
  static constexpr int kNoMatrix = -1;

  struct Loop {
    void (*call)(const void* task, int64_t index);
    const void* task;
    int matrix;
  };
  struct alignas(8) Range {
    uint32_t begin, end;

    bool empty() const { return begin == end; }
  };
  // `loop` may be read only by one who has taken tasks from `left`: the loop cannot end until those are done.
  struct alignas(128) Share {
    std::atomic<Range> left{Range{}};
    Loop loop;
  };

  int members() const { return shares_.size(); }
  void run(const Loop& loop, int64_t count);
  void work(int member, Lookahead& lookahead);
  void serve(int member);
  void sleep();
  void wake();
  void disband();

  std::vector<Share> shares_;
  std::vector<MatrixBytes> matrices_;
  std::vector<std::thread> threads_;
  std::atomic<bool> disbanded_{false};

  alignas(128) std::atomic<int64_t> unfinished_{0};
  std::atomic<bool> out_of_memory_{false};

  alignas(128) std::mutex loop_mutex_;
  Lookahead first_members_lookahead_;
  std::atomic<bool> has_sleepers_{false};
  std::mutex sleep_mutex_;
  std::condition_variable woken_;
  uint64_t wakings_ = 0;
};
