model: Qwen/Qwen2.5-7B-Instruct
served-model-name: qwen
target: tensorrt
max-model-len: 8192
