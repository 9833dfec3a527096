# yaml-language-server: $schema=enginebox.schema.json
# A small model on any CPU:  enginebox serve --config configs/cpu.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
served-model-name: smol
target: cpu

max-model-len: 4096
# More sequences raise the total rate and slow each one.
max-num-seqs: 32
max-queued-requests: 128
# Fixes the memory used. Left out, it follows from the memory that is free.
kv-cache-tokens: 32768
