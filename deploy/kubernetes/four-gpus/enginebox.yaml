model: Qwen/Qwen2.5-72B-Instruct
served-model-name: qwen
target: tensorrt
tensor-parallel-size: 4
max-model-len: 8192
