// The most multiply-adds a second that this x86-64 processor's cores do, in 16-bit integers and in float32.
//
//     g++ -O2 -march=native -fopenmp benchmarks/multiply_peak.cc -o /tmp/peak && /tmp/peak

#include <omp.h>

#include <algorithm>
#include <cstdio>

#if defined(__AVX512BW__)
constexpr int kBytes = 64;
#else
constexpr int kBytes = 32;
#endif
using Vector = int __attribute__((vector_size(kBytes)));

constexpr int kSums = 12;  // enough that no instruction waits for the one before it
constexpr long kRepeats = 20'000'000;
constexpr int kRounds = 5;

void add_integer_products(Vector& sum, Vector factor) {
#if defined(__AVX512VNNI__)
  asm volatile("vpdpwssd %1, %1, %0" : "+v"(sum) : "v"(factor));
#else
  Vector products;
  asm volatile("vpmaddwd %2, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(factor));
#endif
}

void add_float_products(Vector& sum, Vector factor) {
  asm volatile("vfmadd231ps %1, %1, %0" : "+v"(sum) : "v"(factor));
}

template <auto add_products>
double billions_a_second(int bytes_per_number) {
  double best = 0;
  for (int round = 0; round < kRounds; ++round) {
    const double begun = omp_get_wtime();
#pragma omp parallel
    {
      Vector sums[kSums] = {};
      for (long repeat = 0; repeat < kRepeats; ++repeat) {
#pragma GCC unroll kSums
        for (Vector& sum : sums) add_products(sum, Vector{});
      }
    }
    const double count = double(kRepeats) * kSums * (kBytes / bytes_per_number) * omp_get_max_threads();
    best = std::max(best, count / (omp_get_wtime() - begun) / 1e9);
  }
  return best;
}

int main() {
  std::printf("16-bit integers: %.0f billion multiply-adds a second\n", billions_a_second<add_integer_products>(2));
  std::printf("float32: %.0f billion\n", billions_a_second<add_float_products>(4));
}
