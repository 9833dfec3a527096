// Prints the best rate, in bytes per second, at which THREADS threads read BYTES bytes of memory.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

// One word of a cache line is enough to fetch it all, so no arithmetic can be the limit.
struct alignas(64) Line {
  long word;
};

// Several streams at once keep more reads in flight than one does.
long read_all(const Line* lines, size_t count, size_t streams) {
  long seen = 0;
  const size_t length = count / streams;
  for (size_t at = 0; at < length; ++at) {
    for (size_t stream = 0; stream < streams; ++stream) seen |= lines[stream * length + at].word;
  }
  return seen;
}

int main(int, char** arguments) {
  const size_t threads = std::atol(arguments[1]), share = std::atol(arguments[2]) / sizeof(Line) / threads;
  const std::vector<Line> memory(share * threads, Line{1});
  std::vector<long> results(threads);
  double best = 0;
  for (size_t streams : {1, 2, 4, 8}) {
    std::vector<double> rates;
    for (int round = 0; round < 15; ++round) {
      const auto begun = std::chrono::steady_clock::now();
      std::vector<std::thread> readers;
      for (size_t t = 0; t < threads; ++t) {
        readers.emplace_back([&, t] { results[t] = read_all(&memory[t * share], share, streams); });
      }
      for (std::thread& reader : readers) reader.join();
      const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - begun;
      rates.push_back(memory.size() * sizeof(Line) / seconds.count());
    }
    std::sort(rates.begin(), rates.end());
    best = std::max(best, rates[rates.size() / 2]);
  }
  std::printf("%.0f\n", best);
  return results[0] == 0;
}
