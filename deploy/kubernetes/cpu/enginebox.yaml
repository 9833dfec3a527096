model: HuggingFaceTB/SmolLM2-135M-Instruct
served-model-name: smol
target: cpu
max-model-len: 4096
max-num-seqs: 32
kv-cache-tokens: 32768
