"""What we know of the fields in OpenAI's, vLLM's and Anthropic's schemas that a route may lack.

A table of `NeutralValues` lists fields that change the result, each with the values that would change nothing.
It applies only where the route does not declare the field.
"""

from __future__ import annotations

from typing import Any, Dict, Tuple

NeutralValues = Dict[str, Tuple[Any, ...]]

PROMPT_FIELDS: NeutralValues = {
    "add_generation_prompt": (True,),
    "add_special_tokens": (False,),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "documents": ([],),
    "enable_thinking": (),
    "functions": ([],),
    "instructions": ("",),
    "media_io_kwargs": ({},),
    "messages": ([],),
    "mm_processor_kwargs": ({},),
    "prompt": ("",),
    "prompt_embeds": (),
    "reasoning": ({},),
    "reasoning_effort": (),
    "suffix": ("",),
    "system": ("", []),
    "thinking": (),
    "tools": ([],),
    "truncate_prompt_tokens": (),
}

REPLY_FIELDS: NeutralValues = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "beam_width": (1,),
    "best_of": (1,),
    "detokenize": (True,),
    "early_stopping": (False,),
    "ec_transfer_params": ({},),
    "echo": (False,),
    "extra_args": ({},),
    "function_call": ("none", "auto"),
    "guided_whitespace_pattern": (),
    "include_reasoning": (True,),
    "include_stop_str_in_output": (False,),
    "kv_transfer_params": ({},),
    "length_penalty": (1,),
    "logit_bias": ({},),
    "logits_processors": ([],),
    "logprob_token_ids": (),
    "logprobs": (False,),
    "max_completion_tokens": (),
    "max_output_tokens": (),
    "max_tokens": (),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "moderation": (),
    "n": (1,),
    "parallel_tool_calls": (True,),
    "priority": (0,),
    "prompt_logprob_token_ids": (),
    "prompt_logprobs": (),
    "repetition_detection": ({},),
    "response_format": ({"type": "text"},),
    "return_prompt_text": (False,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "return_weight_versions": (False,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (False,),
    "stop": ([], ""),
    "stop_sequences": ([],),
    "stop_token_ids": ([],),
    "structural_tag": (),
    "thinking_token_budget": (-1,),
    "tool_choice": ("none", "auto"),
    "top_logprobs": (0,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    "web_search_options": (),
    # Samplers of transformers, llama.cpp and OpenRouter.
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "repeat_penalty": (1,),
    "top_a": (0,),
    "typical_p": (1,),
}

HARMLESS_FIELDS = frozenset(
    (
        "access_programs",
        "annotations",
        "background_options",
        "betas",
        "billing_policy",
        "citations",
        "disable_fallback",
        "generate_summary",
        "guided_decoding_backend",
        "mm_payload",
        "output_schema",
        "priority",
        "provider_specific_fields",
        "return_mm_kwargs",
        "return_token_offsets",
        "routed_experts_prompt_start",
        "session_id",
        "spaces_between_special_tokens",
        "storage_routing",
        "stream_interval",
        "user_profile_id",
        "uuid",
        "workspace_id",
    )
)
"""These are ignored at any value, even if a table lists them, and are never taken for typos."""

REPLACEMENTS = {
    "chat_template": "the server's --chat-template",
    "documents": "chat_template_kwargs.documents",
    "enable_thinking": "chat_template_kwargs.enable_thinking",
    "function_call": "tool_choice",
    "functions": "tools",
    "prompt_logprobs": "echo with logprobs, at /v1/completions",
    "repeat_penalty": "repetition_penalty",
}
"""What to send instead of a field that is refused."""
