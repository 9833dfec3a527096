"""Writes a Mistral 3 checkpoint for timing, since the smallest real one is too large for two cores.

    python benchmarks/random_vision_model.py FOLDER

Its vision tower has the real models' sizes and random weights. Its decoder is SmolLM2-135M.
"""

import sys

import torch
import transformers

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DECODER_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
_TOWER = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
_PATCH_SIZE, _MAX_SIZE = 14, 1540
_TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else '[IMG]' }}{% endfor %}"
    "{% endif %}{% endfor %}Answer:"
)


def main(folder: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)
    tokenizer.add_tokens(["[IMG]", "[IMG_BREAK]", "[IMG_END]"], special_tokens=True)
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
    images = transformers.PixtralImageProcessorPil(size={"longest_edge": _MAX_SIZE}, patch_size=_PATCH_SIZE)
    images.save_pretrained(folder)

    small = transformers.AutoModel.from_pretrained(SMALL_MODEL)
    small.resize_token_embeddings(len(tokenizer))
    decoder = {
        key: getattr(small.config, key)
        for key in (*_DECODER_KEYS, "head_dim", "max_position_embeddings", "rope_parameters", "rms_norm_eps")
    }
    config = transformers.Mistral3Config(
        text_config=decoder | {"model_type": "mistral", "vocab_size": len(tokenizer), "sliding_window": None},
        vision_config=_TOWER
        | {"model_type": "pixtral", "patch_size": _PATCH_SIZE, "image_size": _MAX_SIZE, "hidden_act": "silu"},
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
    )
    model = transformers.Mistral3ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(small.state_dict())
    model.to(torch.bfloat16).save_pretrained(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
