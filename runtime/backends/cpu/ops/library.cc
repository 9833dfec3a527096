// The entry points of the CPU operators' library, which ONNX Runtime loads.
//
//   common/      SIMD, rounding to integers, the thread pool, and ONNX Runtime's C API
//   matmul/      Linear, Embedding and LayerNorm
//   experts/     Route and Experts
//   attention/   PagedAttention
//   ranks/       AllReduce
//   recurrent/   GatedDeltaNet
#if defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include "common/ort.h"
#include "common/thread_pool.h"
#include "ranks/all_reduce.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

const ort::CustomOp* all_reduce_op();
const ort::CustomOp* embedding_op();
const ort::CustomOp* experts_op();
const ort::CustomOp* gated_delta_net_op();
const ort::CustomOp* layer_norm_op();
const ort::CustomOp* linear_op();
const ort::CustomOp* paged_attention_op();
const ort::CustomOp* route_op();

// ONNX Runtime calls this by name.
EXPORTED ort::Status* RegisterCustomOps(void* session_options, const ort::ApiBase* base) {
  ort::api = base->get_api(ort::kApiVersion);
  return ort::guarded([&] {
    // Sessions keep pointers into the domain, so it lives as long as the library.
    static void* const domain = [] {
      void* created;
      ort::call(ort::kCreateCustomOpDomain, +"enginebox", &created);
      for (const ort::CustomOp* op : {all_reduce_op(), embedding_op(), experts_op(), gated_delta_net_op(),
                                      layer_norm_op(), linear_op(), paged_attention_op(), route_op()}) {
        ort::call(ort::kCustomOpDomainAdd, created, op);
      }
      return created;
    }();
    ort::call(ort::kAddCustomOpDomain, session_options, domain);
  });
}

// To be called before each session is made, from the same thread.
EXPORTED void enginebox_use_threads(int threads) { ThreadPool::set_next_size(threads); }

// Likewise, for a session that is one rank of several.
EXPORTED void enginebox_use_ranks(void* memory, int rank, int size) {
  ranks::set_next_membership({memory, rank, size});
}
EXPORTED int64_t enginebox_shared_bytes(int size) { return ranks::shared_bytes(size); }

// Which builds this processor can run, fastest first. Ask the baseline build: it runs anywhere.
EXPORTED const char* enginebox_instruction_sets() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    return __builtin_cpu_supports("avx512vnni") ? "avx512vnni avx512 avx2 baseline" : "avx512 avx2 baseline";
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return "avx2 baseline";
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) return "dotprod baseline";
#endif
  return "baseline";
}
