"""Every flag of `vllm serve`, as of vLLM 0.36, and what enginebox does with it.

A row has a rule from `vllm_rules.py`, and the flags that it decides on. `flag=` takes a value, `flag=[]` several and
`flag={}` a JSON object. A bare name is a switch. A flag that can change results must never be merely accepted.
"""

from __future__ import annotations

from typing import NamedTuple

from ...runtime.sampling.params import MAX_LOGPROBS
from . import vllm_rules as rules
from .vllm_rules import Rule, accepted, only, refused, renamed, warned

HONOURED_AS_THEY_ARE = """
    allowed-media-domains allowed-origins api-key chat-template default-chat-template-kwargs disable-log-requests
    download-dir dtype enable-lora enable-prefix-caching enforce-eager generation-config gpu-memory-utilization
    hf-overrides host kv-cache-dtype language-model-only lora-modules max-lora-rank max-loras max-model-len
    max-num-batched-tokens max-num-seqs model override-generation-config port quantization reasoning-parser
    revision root-path runner seed served-model-name ssl-certfile ssl-keyfile task tensor-parallel-size tokenizer
    tool-call-parser
"""
"""These are settings of our own, with the same name and meaning."""

_ONE_MACHINE = "A server runs on one machine. Divide the model with --tensor-parallel-size."
_USE_RAY = (
    "A server runs one copy of the model. For more, use Ray Serve with num_replicas: see docs/deployment.md."
)

_TABLE: tuple[tuple[Rule, str], ...] = (
    # Honoured, through a setting of another name.
    (renamed("drain_timeout"), "shutdown-timeout="),
    (renamed("max_queued_requests"), "max-num-queued-reqs="),
    (renamed("disable_log_requests"), "disable-uvicorn-access-log"),
    (rules.request_log, "enable-log-requests"),
    (rules.log_format, "logging-config={}"),
    (rules.conversion, "convert="),
    (rules.media_limits, "limit-mm-per-prompt={}"),
    (rules.speculation, "speculative-config={}"),
    (rules.reasoning_and_grammars, "reasoning-config={} structured-outputs-config={}"),
    # Accepted, since the results are the same without them.
    (accepted("A checkpoint's code is never run."), "trust-remote-code code-revision= model-impl="),
    (
        accepted("This needs no flag here."),
        """enable-auto-tool-choice enable-prompt-tokens-details enable-request-id-headers
        enable-tokenizer-info-endpoint allow-deprecated-quantization kv-sharing-fast-prefill
        sse-keep-alive-interval=""",
    ),
    (
        accepted("enginebox has its own kernels and compiler."),
        """attention-backend= compilation-config={} cudagraph-capture-sizes=[] disable-cascade-attn
        disable-custom-all-reduce enable-flash-late-interaction enable-flashinfer-autotune gdn-prefill-backend=
        guided-decoding-backend= ir-op-priority={} kda-decode-backend= kda-prefill-backend= kernel-config={}
        linear-backend= lora-split-k-reduction= mamba-backend= mamba-prefill-backend= mamba-ssu-algorithm=
        max-cudagraph-capture-size= max-seq-len-to-capture= mm-encoder-attn-backend= moe-backend= monokernel
        optimization-level= performance-mode= replayssm-buffer-len= sparse-indexer-topk-backend=
        specialize-active-lora use-fp64-gumbel use-replayssm""",
    ),
    (
        accepted("It tunes vLLM's scheduler, and enginebox has its own."),
        """async-scheduling async-scheduling-depth= cache-aware-admission-threshold=
        cache-aware-admission-window= disable-chunked-mm-input enable-chunked-prefill enable-prefill-hold
        long-prefill-token-threshold= long-prefill-token-threshold-adaptive max-long-partial-prefills=
        max-num-partial-prefills= num-scheduler-steps= prefill-hold-max-wait= prefill-hold-ttft-weight=
        prefill-schedule-interval= scheduler-reserve-full-isl stream-interval= watermark=""",
    ),
    (
        accepted("It tunes vLLM's caches, and enginebox has its own."),
        """block-size= disable-hybrid-kv-cache-manager enable-cumem-allocator enable-extensible-kv-cache
        enable-mamba-shared-prefix-checkpoint encoder-cache-size= mamba-block-size= mamba-cache-mode=
        max-cpu-loras= max-expert-lora-rank= prefix-cache-retention-interval= prefix-caching-hash-algo=
        prefix-match-unit= swa-bounded-replay swap-space=""",
    ),
    (
        accepted("It tunes how vLLM prepares and passes on images."),
        """disable-mm-preprocessor-cache enable-shm-tensor-arena interleave-mm-strings mm-device-do-normalize
        mm-encoder-tp-mode= mm-hasher-algorithm= mm-ipc-gpu-memory-gb= mm-processor-cache-gb=
        mm-processor-cache-type= mm-processor-device= mm-shm-cache-buffer-name= mm-shm-cache-max-object-size-mb=
        mm-tensor-ipc= skip-mm-profiling""",
    ),
    (
        accepted("It tunes how vLLM reads weights, and enginebox reads them from a bundle."),
        """enable-ep-weight-filter max-parallel-loading-workers= model-loader-extra-config={}
        pt-load-map-location= release-weight-page-cache safetensors-load-strategy= safetensors-prefetch-block-size=
        safetensors-prefetch-num-threads= shuffle-safetensors-files use-tqdm-on-load""",
    ),
    (
        accepted("enginebox starts and connects its own processes."),
        """api-server-count= cpu-distributed-timeout-seconds= distributed-executor-backend=
        distributed-timeout-seconds= enable-batch-sharded-sampling enable-hc-sp fully-sharded-loras master-addr=
        master-port= renderer-num-workers=""",
    ),
    (
        accepted("It concerns a log, a page or a check that only vLLM has."),
        """aggregate-engine-logging disable-log-stats enable-log-deltas enable-logging-iteration-details
        enable-offline-docs fail-on-environ-validation jit-monitor-mode= jit-monitor-verbose log-error-stack
        max-log-len= uvicorn-log-level= watchdog-config={}""",
    ),
    (
        accepted("It tunes a feature that enginebox lacks."),
        """all2all-backend= all2all-timeout-seconds= cohere-format= cohere-is-reasoning-model
        cp-kv-cache-interleave-size= cpu-offload-params=[] data-parallel-address= data-parallel-backend=
        data-parallel-coordinator-startup-timeout-seconds= data-parallel-rpc-port= data-parallel-supervisor-port=
        dbo-decode-token-threshold= dbo-prefill-token-threshold= dbo-schedule= dcp-comm-backend=
        dcp-kv-cache-interleave-size= dcp-q-replicate disable-nccl-for-dp-synchronization
        dp-supervisor-probe-failure-threshold= dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s=
        dp-sync-interval= ec-manager-config={} elastic-ep-max-dp-size= enable-nccl-comm-suspend
        endpoint-plugin-stop-timeout= engram-config={} eplb-config={} expert-placement-strategy=
        fault-tolerance-config={} fingerprint-value= kv-cache-metrics-sample= kv-offloading-backend=
        mamba-cache-philox-rounds= max-async-kv-loads-per-step= max-lora-cls-labels= max-num-inflight-kv-loads=
        mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-every-wrap mm-encoder-fp8-scale-save-margin=
        mm-encoder-fp8-scale-save-path= offload-backend= offload-num-in-group= offload-params=[]
        offload-prefetch-step= pp-microbatch-min-tokens= sleep-mode-backend= sleep-mode-offload-cudagraph
        sleep-preserve-parameter-names=[] video-pruning-method= video-pruning-rate=""",
    ),
    # Accepted with a warning: the results are the same, but speed, memory or monitoring is not.
    (
        warned("Each rank holds a part of every expert, which can be slower."),
        "enable-expert-parallel enable-eplb",
    ),
    (warned("Ranks do not overlap their work with their traffic."), "enable-dbo ubatch-size="),
    (warned("Ranks divide the KV cache only by its heads."), "decode-context-parallel-size="),
    (
        warned("Size the KV cache with --kv-cache-tokens."),
        "kv-cache-memory-bytes= kv-offloading-size= num-gpu-blocks-override=",
    ),
    (
        warned("Use --max-num-seqs, --max-num-batched-tokens and --max-queued-requests."),
        "max-num-active-seqs= max-num-queued-tokens= max-num-scheduled-tokens=",
    ),
    (warned("Start the server under numactl."), "numa-bind numa-bind-cpus=[] numa-bind-nodes=[]"),
    (
        warned("The server's limits on a request are fixed: see docs/operations.md."),
        "h11-max-header-count= h11-max-incomplete-event-size= max-tokenize-tokens=",
    ),
    (warned("There is no /docs page, but /openapi.json stays."), "disable-fastapi-docs"),
    (
        warned("The logs and metrics are those in docs/operations.md, and there is no tracing."),
        """collect-detailed-traces=[] cudagraph-metrics custom-histogram-buckets={}
        disable-access-log-for-endpoints= enable-layerwise-nvtx-tracing enable-log-outputs enable-mfu-metrics
        enable-server-load-tracking kv-cache-metrics log-config-file= log-level=
        otlp-traces-endpoint= profiler-config={} ray-workers-use-nsight show-hidden-metrics-for-version=""",
    ),
    # Accepted with these values, and refused with any other.
    (only("1", _USE_RAY), "data-parallel-size= data-parallel-size-local="),
    (only("0", _USE_RAY), "data-parallel-rank= data-parallel-start-rank="),
    (only("1", _ONE_MACHINE), "nnodes="),
    (only("0", _ONE_MACHINE), "node-rank="),
    (
        only("1", "A model can be divided only with --tensor-parallel-size."),
        "pipeline-parallel-size= prefill-context-parallel-size=",
    ),
    (
        only("0 0.0", "All weights stay on the device. Try --quantize or --tensor-parallel-size."),
        "cpu-offload-gb= offload-group-size=",
    ),
    (
        only(
            "auto fastsafetensors hf instanttensor mistral pt runai_streamer safetensors",
            "Weights are read from safetensors or PyTorch files, in Hugging Face's or Mistral's layout.",
        ),
        "load-format= config-format=",
    ),
    (only("auto hf mistral slow", "The tokenizer comes from the checkpoint's files."), "tokenizer-mode="),
    (only("auto", "Choose the device with --target."), "device="),
    (only("auto", "The form of a message is found from the template."), "chat-template-content-format="),
    (only("auto", "An adapter's type cannot be chosen."), "lora-dtype="),
    (only("auto float32", "Recurrent state is always float32."), "mamba-cache-dtype= mamba-ssm-cache-dtype="),
    (only("auto", "Only a request can make a tool strict."), "tool-strict-level="),
    (only("auto", "Disabled thinking cannot be mapped to an effort."), "anthropic-disabled-thinking-effort="),
    (only("assistant", "A reply's role is always assistant."), "response-role="),
    (only("fcfs", "Requests are served in the order of their arrival."), "scheduling-policy="),
    (only("raw_logprobs", "Log probabilities are always the model's own."), "logprobs-mode="),
    (rules.at_most(MAX_LOGPROBS, f"A request can ask for {MAX_LOGPROBS} at most."), "max-logprobs="),
    (only("none", "Replies have no such field."), "fingerprint-mode= per-request-spec-decode-metrics="),
    (only("0", "Client certificates are not checked. Put a proxy in front."), "ssl-cert-reqs="),
    (only("*", "CORS takes only --allowed-origins."), "allowed-headers=[] allowed-methods=[]"),
    (rules.attention, "attention-config={}"),
    (rules.media_reading, "media-io-kwargs={}"),
    # Refused.
    (
        refused(_USE_RAY),
        """data-parallel-external-lb data-parallel-hybrid-lb data-parallel-multi-port-external-lb
        enable-elastic-ep enable-fault-tolerance""",
    ),
    (refused(_ONE_MACHINE), "headless headless-client-handshake-address="),
    (
        refused("Caches and weights cannot be shared with another server."),
        """ec-events-config={} ec-transfer-config={} enable-scale-out kv-events-config={} kv-transfer-config={}
        mm-encoder-only mm-tensor-refs-config={} model-share-config={} tokens-only weight-transfer-config={}""",
    ),
    (
        refused("enginebox loads no plugins."),
        """additional-config={} io-processor-plugin= logits-processors=[] middleware= model-class-overrides={}
        reasoning-parser-plugin= scheduler-cls= tool-parser-plugin= worker-cls= worker-extension-cls=""",
    ),
    (refused("The server runs no tools. Let the client run them."), "tool-server="),
    (refused("The server cannot be suspended."), "checkpoint-prepare-on-startup enable-sleep-mode"),
    (refused("The server speaks only HTTP, on --host and --port."), "grpc grpc-port= uds="),
    (
        refused("TLS takes only --ssl-certfile and --ssl-keyfile, once. For more, put a proxy in front."),
        "enable-ssl-refresh ssl-ca-certs= ssl-ciphers=",
    ),
    (refused("CORS takes only --allowed-origins. An API key needs no more."), "allow-credentials"),
    (refused("Choose GPUs with CUDA_VISIBLE_DEVICES."), "device-ids=[]"),
    (refused("Put the token in HF_TOKEN, or log in with `hf auth login`."), "hf-token="),
    (
        refused("Download the files that you want to a folder, and name that as MODEL or --tokenizer."),
        "hf-config-path= ignore-patterns=[] tokenizer-revision=",
    ),
    (
        refused("Only --quantize and --kv-cache-dtype choose what is rounded, and how."),
        """calculate-kv-scales enable-mamba-cache-stochastic-rounding kv-cache-dtype-skip-layers=[]
        mm-encoder-attn-dtype= quantization-config={}""",
    ),
    (refused("A model's sliding windows are part of its graph."), "disable-sliding-window"),
    (refused("Pooling follows the checkpoint's own files."), "pooler-config={} override-pooler-config={}"),
    (
        refused("Images are prepared as the checkpoint says."),
        "mm-processor-kwargs={} trust-request-mm-kwargs",
    ),
    (refused("The server reads no local files. Send images as data URLs."), "allowed-local-media-path="),
    (
        refused("A request cannot bring this kind of input."),
        """enable-mm-embeds enable-prompt-embeds enable-prompt-token-ids enable-trace-replay
        trust-request-chat-template""",
    ),
    (
        refused("Replies cannot hold this."),
        """aux-output-config={} enable-per-request-metrics enable-return-routed-experts return-sampling-mask
        return-tokens-as-token-ids""",
    ),
    (refused("Send stream_options.include_usage with each request."), "enable-force-include-usage"),
    (refused("Send logit_bias with each request."), "masked-token-ids=[]"),
    (refused("Leave the tools out of such requests."), "exclude-tools-when-tool-choice-none"),
    (refused("Send an effort that the chat template knows."), "reasoning-effort-map={}"),
    (refused("The tokenizer is always loaded. A prompt can still be token ids."), "skip-tokenizer-init"),
    (
        refused("enginebox neither watermarks text nor decodes by diffusion."),
        "diffusion-config={} watermark-config={}",
    ),
    (
        refused("Which modules an adapter applies to cannot be chosen."),
        """default-mm-loras={} enable-lora-embedding-modules enable-mixed-moe-lora-format enable-moe-shared-loras
        enable-tower-connector-lora lora-target-modules=[]""",
    ),
)

OTHER_SPELLINGS = {
    "-O": "optimization-level",
    "-ac": "attention-config",
    "-asc": "api-server-count",
    "-cc": "compilation-config",
    "-dc": "diffusion-config",
    "-dcp": "decode-context-parallel-size",
    "-dp": "data-parallel-size",
    "-dpa": "data-parallel-address",
    "-dpb": "data-parallel-backend",
    "-dpe": "data-parallel-external-lb",
    "-dph": "data-parallel-hybrid-lb",
    "-dpl": "data-parallel-size-local",
    "-dpm": "data-parallel-multi-port-external-lb",
    "-dpn": "data-parallel-rank",
    "-dpp": "data-parallel-rpc-port",
    "-dpr": "data-parallel-start-rank",
    "-ep": "enable-expert-parallel",
    "-n": "nnodes",
    "-pcp": "prefill-context-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-q": "quantization",
    "-r": "node-rank",
    "-sc": "speculative-config",
    "device-memory-utilization": "gpu-memory-utilization",
    "rope-scaling": "hf-overrides.rope_scaling",
    "rope-theta": "hf-overrides.rope_theta",
    "spec-method": "speculative-config.method",
    "spec-model": "speculative-config.model",
    "spec-tokens": "speculative-config.num_speculative_tokens",
    "tensor-parallel": "tensor-parallel-size",  # vLLM takes any abbreviation, and its recipes use this one
}


class VllmFlag(NamedTuple):
    kind: type
    rule: Rule


_KINDS = {"": bool, "=": str, "=[]": list, "={}": dict}

VLLM_FLAGS = {
    name.replace("-", "_"): VllmFlag(_KINDS[equals + form], rule)
    for rule, flags in _TABLE
    for name, equals, form in (flag.partition("=") for flag in flags.split())
}
