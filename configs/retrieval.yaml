# yaml-language-server: $schema=enginebox.schema.json
# Chat, embeddings and reranking behind one port:  enginebox serve --config configs/retrieval.yaml
port: 8000
max-model-len: 256 # a default for the models below

models:
  - model: HuggingFaceTB/SmolLM2-360M-Instruct
    served-model-name: chat
    max-model-len: 8192
  - model: sentence-transformers/all-MiniLM-L6-v2
    served-model-name: embed
  - model: cross-encoder/ms-marco-MiniLM-L6-v2
    served-model-name: rerank
