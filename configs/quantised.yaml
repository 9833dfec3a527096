# yaml-language-server: $schema=enginebox.schema.json
# Weights rounded to 8 bits, for the GPU if there is one and else the CPU. One file does for both commands:
#   enginebox serve --config configs/quantised.yaml
#   enginebox export --config configs/quantised.yaml -o smol-int8
model: HuggingFaceTB/SmolLM2-360M-Instruct
served-model-name: smol
quantize: int8

max-model-len: 4096
