"""What a bundle says about itself. docs/bundles.md describes the format."""

from __future__ import annotations

from typing import Any, Dict, List, Literal, Optional, Tuple

from msgspec import Struct, field
from msgspec.structs import replace

FORMAT_VERSION = 1

BLOCK_SIZE = 16
"""Tokens in a KV block. Every backend's kernels are built for it."""

IMAGE_TOKEN = "[IMG]"

Target = Literal["cpu", "tensorrt", "tensorrt-rtx"]
Dtype = Literal["float32", "float16", "bfloat16"]
Task = Literal["generate", "embed", "score"]
PoolingMode = Literal["cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
Activation = Literal["identity", "relu", "sigmoid", "tanh"]
Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]

FULL_CACHE = "full"
WINDOW_CACHE = "window"
SHARED_CACHE = "shared"
RECURRENT_CACHE = "recurrent"


def blocks_for(tokens: int) -> int:
    """How many KV blocks it takes to hold that many tokens."""
    return -(-tokens // BLOCK_SIZE)


class CacheSpec(Struct, frozen=True, omit_defaults=True):
    """What one layer must remember of a sequence from one step to the next.

    Only `kind` is required, and it may be any text. A kind from a later release can then still be read, and
    refused by name instead of as a damaged manifest.
    """

    kind: str
    """FULL_CACHE: the keys and values of every token. WINDOW_CACHE: those of the last `window` tokens.
    SHARED_CACHE: nothing, since it reads what layer `source` keeps. RECURRENT_CACHE: `state_size` floats."""
    num_kv_heads: int = 0
    head_dim: int = 0
    window: Optional[int] = None
    source: Optional[int] = None
    state_size: int = 0


class Geometry(Struct, frozen=True):
    """The decoder's sizes. With several ranks, the heads and the MLP's width are rank 0's."""

    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    max_positions: int
    short_length: Optional[int] = None
    """LongRoPE: a sequence with more tokens than this has all of them rotated at other frequencies."""
    hidden_size: Optional[int] = None
    mlp_size: Optional[int] = None
    """These two serve only to forecast memory, and a bundle may lack them."""
    cache: Optional[Tuple[CacheSpec, ...]] = None
    """A spec for each layer. A bundle may lack them, so read `cache_specs` instead."""
    cache_groups: bool = False
    """Whether the graph lets layers have block tables and head sizes of their own."""
    num_experts: int = 0
    experts_per_token: int = 0
    """In each layer that is a mixture of experts."""
    whole_inputs: bool = False
    """Whether one step must hold all of a sequence. It may then ask for a row of output for each token."""

    def most_rows(self, tokens: int, sequences: int) -> int:
        """Of output, in a step of that size."""
        return tokens if self.whole_inputs else sequences

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        """Where none are recorded, every layer counts as full, which is enough for a layer with a window too."""
        if self.cache is None:
            return (CacheSpec(FULL_CACHE, self.num_kv_heads, self.head_dim),) * self.num_layers
        return self.cache

    @property
    def state_sizes(self) -> dict[int, int]:
        """Of the recurrent layers, by their numbers."""
        specs = enumerate(self.cache_specs)
        return {layer: spec.state_size for layer, spec in specs if spec.kind == RECURRENT_CACHE}


class Source(Struct, frozen=True):
    name: str
    revision: Optional[str]
    model_type: str
    hf_overrides: Optional[Dict[str, Any]] = None


class Vocabulary(Struct, frozen=True):
    token_count: int
    """How many ids the tokenizer has. Higher ids only pad the model's matrices, and are never generated."""
    longest_token_chars: int
    special_tokens: Dict[str, str]
    """The variables that chat templates read, such as `bos_token`."""


class GenerationDefaults(Struct, frozen=True):
    eos_token_ids: List[int]
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0


class Pooling(Struct, frozen=True, kw_only=True):
    """How a model that embeds or scores gets from text to its result. The graph gives tokens' final states."""

    state_size: int
    size: int
    """Of the result."""
    modes: Tuple[PoolingMode, ...] = ("mean",)
    """Each makes one vector of the states, and these are joined."""
    dense: Tuple[Activation, ...] = ()
    """The activation of each linear layer that follows. Their weights are in `head.npz`."""
    dimensions: Optional[int] = None
    """How many of an embedding's values are kept, unless a request says otherwise."""
    normalize: bool = False
    similarity: Similarity = "cosine"
    activation: Activation = "identity"
    """Of a reranker's score."""
    prompts: Dict[str, str] = {}
    default_prompt: str = ""
    pools_prompt: bool = True
    truncation_side: Literal["left", "right"] = "right"
    token_types: int = 1
    """A token of type 1 has max_positions + 1 added to its position."""
    padding_id: Optional[int] = None
    """RoBERTa gives this token the position max_positions, and does not count it."""


class Vision(Struct, frozen=True):
    """How images are cut up for `vision.onnx`, and laid out in a prompt."""

    patch_size: int
    merge_size: int
    """A token stands for this many patches across, and as many down."""
    max_size: int
    """Pixels along the longer side."""
    mean: Tuple[float, float, float]
    std: Tuple[float, float, float]
    hidden_size: int
    """The width of the rows that it gives, which is the decoder's hidden size."""
    image_token_id: int
    break_token_id: int
    end_token_id: int

    @property
    def max_rows(self) -> int:
        """The rows that the largest image gives: one for each of its image tokens."""
        return (-(-self.max_size // (self.patch_size * self.merge_size))) ** 2


class LoraRoom(Struct, frozen=True):
    """The room that the graph has for LoRA adapters. The defaults are vLLM's."""

    max_loras: int = 1
    """Different adapters in one batch."""
    max_rank: int = 16
    adapter_size: int = 0
    """About how many weights the largest adapter that fits has on rank 0. It serves only to forecast memory."""


class EngineInfo(Struct, frozen=True):
    """What `model.plan` was built with and for."""

    tensorrt_version: str
    gpu_arch: str
    plugin_version: str
    max_tokens: int
    max_sequences: int
    cuda_major: int = 13

    @property
    def platform(self) -> str:
        """All that must be the same on the machine that runs it."""
        return (
            f"TensorRT {self.tensorrt_version}, {self.gpu_arch}, CUDA {self.cuda_major} "
            f"and plugin version {self.plugin_version}"
        )


class FileRecord(Struct, frozen=True):
    size: int
    sha256: str


class Manifest(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    target: Target
    dtype: Dtype
    quantization: Optional[str] = None
    source: Source
    task: Task = "generate"
    tensor_parallel_size: int = 1
    geometry: Geometry
    vocabulary: Vocabulary
    generation: GenerationDefaults = field(default_factory=lambda: GenerationDefaults([]))
    pooling: Optional[Pooling] = None
    vision: Optional[Vision] = None
    vision_left_out: Optional[str] = None
    """Why the bundle lacks the checkpoint's vision tower, for a request that sends an image."""
    lora: Optional[LoraRoom] = None
    engine: Optional[EngineInfo] = None
    tools: Dict[str, str]
    files: Dict[str, FileRecord] = {}

    def __post_init__(self) -> None:
        if self.tensor_parallel_size < 1:
            raise ValueError("tensor_parallel_size must be 1 or more")
        if (self.task == "generate") != (self.pooling is None):
            raise ValueError("pooling must be given for the tasks embed and score, and only for those")

    @property
    def output_size(self) -> int:
        """The width of the graph's rows."""
        return self.pooling.state_size if self.pooling else self.geometry.vocab_size

    def for_rank(self, rank: int) -> Manifest:
        """Only rank 0 takes images."""
        return replace(self, vision=None) if rank else self
