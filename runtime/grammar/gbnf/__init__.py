"""GBNF, the grammar notation of llama.cpp, translated into Lark for llguidance."""
