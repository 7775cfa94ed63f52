"""Low-rank adaptation (LoRA): freezes the backbone, and trains a low-rank update to each linear layer of its blocks."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec

from pretrain.config.model import LoraConfig
from pretrain.kernels.matmul import einsum
from pretrain.models.language_model import LanguageModel
from pretrain.models.layers.linear import LoraAdapter, list_linear_layers
from pretrain.models.params import Params, ParamSpec, update_param_specs
from pretrain.models.task_model import TaskModel


def add_lora(lora: LoraConfig, model: LanguageModel | TaskModel, rngs: nnx.Rngs) -> LanguageModel | TaskModel:
    """Freeze the backbone and the output embeddings, and add adapters, in place. Does nothing without `lora.rank`."""
    if lora.rank:
        update_param_specs([model.backbone, getattr(model, "output", None)], trainable=False)
        for layer in list_linear_layers(model):
            if layer.weight.spec.is_block_weight:
                layer.adapter = LoraAdapter(layer, lora.rank, lora.scale, rngs)
    return model


def get_abstract_adapters(
    lora: LoraConfig, abstract_params: dict[str, jax.ShapeDtypeStruct], param_specs: dict[str, ParamSpec]
) -> dict[str, jax.ShapeDtypeStruct]:
    """Describe the adapter parameters, replicated, that `merge_lora` needs for `abstract_params`."""
    adapters = {}
    for name, weight in abstract_params.items():
        if lora.rank and param_specs[name].is_block_weight:
            replicated = weight.sharding.update(spec=PartitionSpec())
            down, up = _get_adapter_paths(name)
            adapters[down] = jax.ShapeDtypeStruct((weight.shape[0], lora.rank), weight.dtype, sharding=replicated)
            adapters[up] = jax.ShapeDtypeStruct((lora.rank, weight.shape[1]), weight.dtype, sharding=replicated)
    return adapters


def merge_lora(lora: LoraConfig, params: Params, param_specs: dict[str, ParamSpec]) -> Params:
    """Add each adapter to its weight.

    Args:
        lora: The config that the adapters were trained with.
        params: Any subset of the parameters, with the adapters of each block weight among them.
        param_specs: The specs of the same model without adapters.

    Returns:
        The parameters of an equivalent model without adapters.
    """
    merged = {name: value for name, value in params.items() if name in param_specs}
    for name in merged:
        if lora.rank and param_specs[name].is_block_weight:
            down, up = _get_adapter_paths(name)
            merged[name] += lora.scale * einsum("ir,ro->io", params[down], params[up], jnp.float32)
    return merged


def _get_adapter_paths(weight_path: str) -> tuple[str, str]:
    layer_path = weight_path.removesuffix(".weight")
    return f"{layer_path}.adapter.down", f"{layer_path}.adapter.up"
