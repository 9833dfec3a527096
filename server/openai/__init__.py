"""The OpenAI API with vLLM's extensions, translated to and from the frontend's types."""
