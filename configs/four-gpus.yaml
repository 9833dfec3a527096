# yaml-language-server: $schema=enginebox.schema.json
# A 72B model on four GPUs of 48 GB or more:  enginebox serve --config configs/four-gpus.yaml
# `enginebox inspect --config configs/four-gpus.yaml` forecasts each GPU's memory without downloading the weights.
model: Qwen/Qwen2.5-72B-Instruct
served-model-name: qwen
target: tensorrt
tensor-parallel-size: 4

max-model-len: 8192
