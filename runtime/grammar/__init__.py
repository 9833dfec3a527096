"""Structured output: building grammars, and masking the tokens that they forbid."""
