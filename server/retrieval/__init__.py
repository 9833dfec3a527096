"""Embeddings, scores and reranking, in the shapes of OpenAI and vLLM."""
