"""The model config. Every supported architecture is a choice of these values."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from pretrain.config.base import COMMA_SEPARATED, BaseConfig, Count, Size, Tag, list_keys
from pretrain.errors import UserError
from pretrain.utils.integers import ceil_div

MAX_LAYERS = 1024  # each layer is built and compiled separately

Activation = Literal["gelu", "gelu_tanh", "silu", "relu"]
DropoutRate = Annotated[float, Field(ge=0, lt=1)]
Int32Size = Annotated[int, Field(gt=0, lt=2**31)]  # ids and positions are int32
ModelFamily = Literal[
    "bert", "distilbert", "roberta", "xlm-roberta", "modernbert", "gpt2", "llama", "qwen3", "t5", "vit"
]
ModelType = Literal["encoder", "decoder", "encoder-decoder", "word-embedding"]


class ModelTypeInfo(NamedTuple):
    """The text that error messages use for a model type."""

    description: str
    required_keys: str
    objective: str
    preset: str


MODEL_TYPES: dict[ModelType, ModelTypeInfo] = {
    "decoder": ModelTypeInfo("a decoder", "model.causal=true, and no model.encoder_layers", "causal", "gpt2-124m"),
    "encoder": ModelTypeInfo("an encoder", "model.causal=false", "masked", "bert-base"),
    "encoder-decoder": ModelTypeInfo(
        "an encoder-decoder", "model.causal=true and model.encoder_layers", "spans", "t5-small"
    ),
    "word-embedding": ModelTypeInfo("a word embedding model", "model.layers=0", "skip_gram", "word2vec"),
}


class ModelConfig(BaseConfig):
    """The `model.*` keys. The defaults are those of GPT-2."""

    family: Annotated[ModelFamily | None, Tag.EXPORT_ONLY] = None
    """Hugging Face `model_type` of exports. It changes no other key. Default: the first that fits the architecture."""
    backbone: Literal["transformer", "lstm", "gru", "conv"] = "transformer"
    """Token-mixing layer of each block."""
    layers: Annotated[int, Field(ge=0, le=MAX_LAYERS)] = 12
    """Number of blocks (depth). 0 gives an embedding-only model (Word2Vec)."""
    share_layers: bool = False
    """Cross-layer parameter sharing: apply one block `layers` times, as in the Universal Transformer."""
    width: Size = 768
    """Hidden size (`d_model`)."""
    heads: Count = 12
    """Number of attention (query) heads."""
    kv_heads: Count | None = None
    """Number of key/value heads. Fewer than `heads` gives grouped-query attention (GQA). Default: `heads`."""
    head_width: Count | None = None
    """Size of each attention head (`head_dim`). Default: `width / heads`."""
    mlp_width: Size | None = None
    """MLP (feed-forward) intermediate size. Default: 4 x `width`, or about 8/3 x `width` if `gated`.

    For other backbones, the RNN state size or the number of convolution channels. Default: `width`.
    """
    kernel_size: Annotated[int, Field(ge=2, le=1024)] = 3
    """Convolution kernel size, in tokens."""
    vocab_size: Int32Size | None = None
    """Vocabulary size, which the tokenizer determines. A different value raises an error."""

    causal: bool = True
    """Causal attention: a token attends only to itself and earlier tokens. Must match the objective."""
    window: Int32Size | None = None
    """Sliding-window (local) attention: a token attends only to tokens fewer than this many positions away."""
    global_every: PositiveInt | None = None
    """With `window`, layers 0, n, 2n, ... use global attention."""
    qk_norm: bool = False
    """QK-norm: normalize the queries and keys of each head."""
    scale_attention: bool = True
    """Divide attention scores by sqrt(`head_width`). T5 does not."""

    encoder_layers: Annotated[int, Field(gt=0, le=MAX_LAYERS)] | None = None
    """Number of encoder blocks of an encoder-decoder. `layers` and `causal` then describe the decoder."""
    cross_attention: Literal["dot", "additive"] = "dot"
    """Score function of cross-attention: dot product, or additive (Bahdanau)."""
    cross_layers: PositiveInt | None = None
    """Number of decoder blocks, from the first, that have cross-attention. Default: all."""

    positions: Literal["learned", "rotary", "sinusoidal", "relative", "buckets", "none"] = "learned"
    """Position encoding. `rotary` is RoPE, `relative` is that of Shaw et al., and `buckets` is T5's relative bias."""
    relative_reach: Int32Size = 128
    """`relative`, `buckets`: maximum relative distance. Larger distances are clipped to it."""
    relative_buckets: Annotated[int, Field(ge=4, le=2**16)] = 32
    """`buckets`: number of relative position buckets."""
    max_positions: Int32Size | None = None
    """Maximum sequence length of the model. Default: `seq_len`."""
    rope_theta: PositiveFloat = 10_000
    """RoPE base."""
    local_rope_theta: PositiveFloat | None = None
    """RoPE base of sliding-window layers. Default: `rope_theta`."""
    token_types: Annotated[int, Field(ge=0, le=2**16)] = 0
    """Number of token type (segment) embeddings. BERT has 2."""

    image_size: Annotated[int, Field(gt=0, le=4096)] | None = None
    """Makes the encoder a Vision Transformer (ViT) whose input images are resized to this side length, in pixels."""
    patch_size: Count = 16
    """Side length of an image patch, in pixels."""
    image_mean: Annotated[tuple[float, float, float], COMMA_SEPARATED] = (0.5, 0.5, 0.5)
    """Mean that is subtracted from RGB values in [0, 1]."""
    image_std: Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], COMMA_SEPARATED] = (0.5, 0.5, 0.5)
    """Standard deviation by which the centered RGB values are divided."""

    norm: Literal["layer", "rms"] = "layer"
    """LayerNorm or RMSNorm."""
    norm_place: Literal["pre", "post"] = "pre"
    """Pre-norm (before each sublayer) or post-norm (after each residual addition)."""
    norm_eps: PositiveFloat = 1e-5
    """Epsilon of all normalization layers."""
    embedding_norm: bool = False
    """Normalize the embeddings. With pre-norm, this replaces the first attention norm, as in ModernBERT."""
    activation: Activation = "gelu_tanh"
    """Activation function of the MLP."""
    head_activation: Activation | None = None
    """Activation function of the masked-LM output layer. Default: `activation`."""
    gated: bool = False
    """Gated MLP: SwiGLU with `silu`, GeGLU with `gelu`."""
    bias: bool = True
    """Use biases in linear layers and LayerNorm."""
    tie_embeddings: bool = True
    """Weight tying: the output layer shares the token embedding matrix."""
    scale_inputs: bool = False
    """Multiply the token embeddings by sqrt(`width`), as in the original Transformer."""
    scale_outputs: bool = False
    """Divide the logits by sqrt(`width`), as in T5."""

    dropout: Annotated[DropoutRate, Tag.TRAINING_ONLY] = 0.0
    """Dropout rate of the embeddings and of each sublayer's output."""
    attention_dropout: Annotated[DropoutRate, Tag.TRAINING_ONLY] = 0.0
    """Dropout rate of attention probabilities. Only the portable attention kernel supports it."""
    init_std: Annotated[PositiveFloat, Tag.TRAINING_ONLY] = 0.02
    """Standard deviation of the weight initialization."""
    residual_init: Annotated[Literal["plain", "scaled", "zero"], Tag.TRAINING_ONLY] = "scaled"
    """Initialization of each sublayer's output projection: `init_std`, `init_std` / sqrt(2 x `layers`), or zero."""
    embedding_scale: PositiveFloat = 1.0
    """Multiplier of the token embeddings' initial values and of their optimizer updates."""

    @model_validator(mode="after")
    def _validate_shapes(self) -> Self:
        if self.image_size and (self.image_size % self.patch_size or self.image_size < 3 * self.patch_size):
            raise UserError(
                f"model.image_size={self.image_size} must be a multiple of model.patch_size={self.patch_size} "
                f"and at least {3 * self.patch_size}."
            )
        if self.has_attention and not self.head_width and self.width % self.heads:
            raise UserError(f"model.width={self.width} must be a multiple of model.heads={self.heads}.")
        if self.heads % self.num_kv_heads:
            raise UserError(f"model.heads={self.heads} must be a multiple of model.kv_heads={self.kv_heads}.")
        if self.positions == "rotary" and self.head_dim % 2:
            raise UserError(f"model.positions=rotary needs an even model.head_width, not {self.head_dim}.")
        if self.positions == "sinusoidal" and self.width % 2:
            raise UserError(f"model.positions=sinusoidal needs an even model.width, not {self.width}.")
        if self.positions == "buckets" and self.relative_reach <= (limit := self.relative_buckets // 2):
            raise UserError(f"model.relative_reach={self.relative_reach} must exceed relative_buckets / 2 = {limit}.")
        if self.backbone in ("lstm", "gru") and self.model_type != "decoder" and self.mlp_dim % 2:
            raise UserError(f"A bidirectional {self.backbone} needs an even model.mlp_width, not {self.mlp_dim}.")
        return self

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        attention_keys = [name for name in ("window", "qk_norm", "gated") if getattr(self, name)]
        if self.positions in ("rotary", "relative", "buckets"):
            attention_keys.append("positions")
        if attention_keys and not self.is_transformer:
            name = attention_keys[0]
            raise UserError(f"model.{name}={getattr(self, name)} needs model.backbone=transformer. Change either.")
        if self.image_size and self.model_type not in ("encoder", "encoder-decoder"):
            raise UserError("model.image_size needs an encoder. Set model.causal=false, or model.encoder_layers.")
        if self.encoder_layers and not self.causal:
            raise UserError("model.encoder_layers makes an encoder-decoder, whose decoder needs model.causal=true.")
        if self.cross_attention == "additive" and self.num_kv_heads != self.heads:
            raise UserError(f"model.cross_attention=additive does not support model.kv_heads={self.kv_heads}. Omit it.")
        if self.share_layers and (self.global_every or self.cross_layers):
            raise UserError("model.share_layers needs identical layers. Omit model.global_every and cross_layers.")
        return self

    @property
    def model_type(self) -> ModelType:
        if not self.layers:
            return "word-embedding"
        if self.encoder_layers:
            return "encoder-decoder"
        return "decoder" if self.causal else "encoder"

    @property
    def encoder_config(self) -> Self | None:
        """The config of the encoder stack, if this is an encoder-decoder."""
        changes: dict[str, Any] = {"layers": self.encoder_layers, "causal": False, "encoder_layers": None}
        changes["max_positions"] = self.num_image_tokens or self.max_positions
        return self.model_copy(update=changes) if self.encoder_layers else None

    @property
    def num_image_tokens(self) -> int:
        """The number of patches plus the class token, or 0 for a text model."""
        return 1 + (self.image_size // self.patch_size) ** 2 if self.image_size else 0

    @property
    def has_text(self) -> bool:
        return not self.image_size or bool(self.encoder_layers)

    @property
    def is_transformer(self) -> bool:
        return self.backbone == "transformer"

    @property
    def has_attention(self) -> bool:
        return (self.is_transformer and self.layers > 0) or bool(self.encoder_layers)

    @property
    def supports_fused_attention(self) -> bool:
        """Whether all attention is self-attention without a position bias."""
        return self.has_attention and not self.encoder_layers and self.positions not in ("relative", "buckets")

    @property
    def num_distinct_layers(self) -> int:
        return 1 if self.share_layers else self.layers

    @property
    def num_cross_attention_layers(self) -> int:
        return min(self.cross_layers or self.layers, self.layers) if self.encoder_layers else 0

    @property
    def num_kv_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_dim(self) -> int:
        return self.head_width or self.width // self.heads

    @property
    def mlp_dim(self) -> int:
        # A gated MLP has three matrices, so 8/3 x width, rounded up to a multiple of 64, keeps the parameter count.
        default = ceil_div(8 * self.width, 3 * 64) * 64 if self.gated else 4 * self.width
        return self.mlp_width or (default if self.is_transformer else self.width)

    def get_window_size(self, layer_index: int) -> int | None:
        return None if self.global_every and layer_index % self.global_every == 0 else self.window

    def get_rope_theta(self, layer_index: int) -> float:
        return (self.get_window_size(layer_index) and self.local_rope_theta) or self.rope_theta

    def describe_architecture(self) -> dict[str, Any]:
        """Return the values that determine what a set of parameters computes, with all defaults filled in."""
        excluded_keys = {"family", "global_every", "local_rope_theta", "embedding_scale"}
        return self.model_dump(exclude={*excluded_keys, *list_keys(ModelConfig, Tag.TRAINING_ONLY)}) | {
            "cross_layers": self.num_cross_attention_layers,
            "kernel_size": self.kernel_size if self.backbone == "conv" else None,
            "relative_reach": self.relative_reach if self.positions in ("relative", "buckets") else None,
            "relative_buckets": self.relative_buckets if self.positions == "buckets" else None,
            "kv_heads": self.num_kv_heads,
            "head_width": self.head_dim,
            "mlp_width": self.mlp_dim,
            "head_activation": None if self.causal else self.head_activation or self.activation,
            "window": [self.get_window_size(index) for index in range(self.layers)],
            "rope_theta": [self.get_rope_theta(index) for index in range(self.layers) if self.positions == "rotary"],
        }

    def resolve_sizes(self, vocab_size: int, seq_len: int) -> "ResolvedModelConfig":
        """Fill in `vocab_size` from the tokenizer, and `max_positions` from `seq_len` unless it is set."""
        if self.vocab_size not in (None, vocab_size):
            raise UserError(
                f"model.vocab_size={self.vocab_size} contradicts the tokenizer's {vocab_size} tokens. "
                "Omit it; tokenizer.vocab_size sets the size of a new vocabulary."
            )
        max_positions = (self.max_positions or seq_len) if self.has_text else self.num_image_tokens
        return ResolvedModelConfig(**dict(self) | {"vocab_size": vocab_size, "max_positions": max_positions})


class ResolvedModelConfig(ModelConfig):
    """A model config whose data-dependent sizes are known, so that a model can be built from it."""

    vocab_size: PositiveInt
    max_positions: PositiveInt


class LoraConfig(BaseConfig):
    rank: Count | None = None
    """Rank of the LoRA adapters. Default: no adapters (full fine-tuning)."""
    alpha: PositiveFloat | None = None
    """Adapter outputs are scaled by `alpha / rank`. Default: 2 x `rank`."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 2.0
