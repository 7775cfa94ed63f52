"""Describes the operations of a model that can have fused kernels."""

from pretrain.config.mesh import MeshConfig
from pretrain.config.model import ResolvedModelConfig
from pretrain.kernels.attention.reference import AttentionConfig
from pretrain.kernels.normalization.reference import NormConfig
from pretrain.kernels.types import AttentionSpec, CrossEntropySpec, MlpSpec, NormSpec, OperationSpec, RopeSpec


def build_kernel_specs(
    config: ResolvedModelConfig,
    mesh: MeshConfig,
    seq_len: int,
    documents_per_row: int,
    has_adapters: bool = False,
    has_lm_head: bool = True,
) -> dict[str, OperationSpec]:
    """Return the shape of each operation on one device, by field of `KernelSet`."""
    if not config.layers:
        return {}
    specs: dict[str, OperationSpec] = {}
    norm = NormConfig(config.norm == "layer", config.norm_eps)
    head_counts = config.heads // mesh.tensor, config.num_kv_heads // mesh.tensor
    if config.supports_fused_attention and config.is_transformer:
        window_sizes = dict.fromkeys(map(config.get_window_size, range(config.layers)))
        configs = tuple(AttentionConfig(config.causal, size, config.attention_dropout) for size in window_sizes)
        heads, kv_heads = (count // mesh.context for count in head_counts)
        specs["attention"] = AttentionSpec(configs, seq_len, heads, kv_heads, config.head_dim, documents_per_row)
    if config.positions == "rotary":
        specs["rope"] = RopeSpec(*head_counts, config.head_dim, norm if config.qk_norm else None)
    has_norm_bias = norm.center and config.bias
    specs["norm"] = NormSpec(config.width, norm, has_norm_bias, config.norm_place == "pre", config.dropout)
    if config.is_transformer and not has_adapters:
        mlp_dim = config.mlp_dim // mesh.tensor
        specs["mlp"] = MlpSpec(config.width, mlp_dim, config.activation, config.gated, config.bias)
    if has_lm_head:
        specs["cross_entropy"] = CrossEntropySpec(config.vocab_size, has_bias=not config.causal)
    return specs
