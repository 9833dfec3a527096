# yaml-language-server: $schema=enginebox.schema.json
# A 7B model on one GPU of 24 GB or more:  enginebox serve --config configs/gpu.yaml
# `enginebox inspect --config configs/gpu.yaml` forecasts the memory without downloading the weights.
model: Qwen/Qwen2.5-7B-Instruct
served-model-name: qwen
target: tensorrt

max-model-len: 8192
max-num-seqs: 256
max-num-batched-tokens: 2048
gpu-memory-utilization: 0.9

# To serve other machines, set the key in ENGINEBOX_API_KEY and uncomment:
# host: 0.0.0.0
