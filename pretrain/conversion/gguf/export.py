"""Writes a decoder as a single GGUF file for llama.cpp."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import gguf
import jax
import numpy as np
from gguf import GGMLQuantizationType

from pretrain.config.model import MODEL_TYPES, ResolvedModelConfig
from pretrain.conversion import verification
from pretrain.conversion.architectures.base import Architecture
from pretrain.conversion.architectures.registry import get_architecture
from pretrain.conversion.atomic_output import create_path_atomically
from pretrain.conversion.gguf.checksum import add_checksum_keys, inspect_gguf_file, write_checksum
from pretrain.conversion.gguf.generation import write_sampling_defaults, write_stop_tokens
from pretrain.conversion.gguf.tokenizer import build_token_list, write_tokenizer
from pretrain.conversion.huggingface.config import build_hf_config
from pretrain.conversion.source import ModelSource
from pretrain.conversion.tensor_mapping import TensorMapping, convert_tensors, expand_module_map
from pretrain.errors import UserError
from pretrain.models.params import Params

Q8_BLOCK_SIZE = 32  # the number of values that share one scale in q8_0


def export_gguf(source: ModelSource, output_path: Path, dtype: str) -> None:
    """Write the model with `dtype` ("f16" or "q8_0") matrices, and verify the file by reading it back.

    Raises:
        UserError: If llama.cpp does not implement the model or its tokenizer, or `output_path` is not an export.
        PretrainError: If writing or verification fails. `output_path` is then unchanged.
    """
    if source.readout:
        raise UserError("GGUF export is for models that generate text, but this one has another head. Use --format hf.")
    architecture = _select_architecture(source.config)
    mappings = expand_module_map(architecture.gguf_modules, source.abstract_model)
    codec = _TensorCodec(dtype, source.config.head_dim if architecture.gguf_interleaves_rope else None)
    writer = gguf.GGUFWriter(None, architecture.model_type)
    add_checksum_keys(writer)
    _write_config(writer, source.config, dtype)
    write_tokenizer(writer, source)
    write_stop_tokens(writer, source)
    write_sampling_defaults(writer, source)
    for mapping in mappings:
        ggml_type = codec.get_ggml_type(mapping)
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
        byte_count = int(np.prod(mapping.shape)) // block_size * block_bytes
        writer.add_tensor_info(mapping.name, mapping.shape, np.dtype("float32"), byte_count, ggml_type)

    with create_path_atomically(output_path, inspect_gguf_file) as path:
        try:
            writer.write_header_to_file(path)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for mapping, array in convert_tensors(source, mappings):
                writer.write_tensor_data(codec.encode(mapping, array))
        finally:
            writer.close()
        write_checksum(path)
        _verify_export(source, path, mappings, codec)


def _select_architecture(config: ResolvedModelConfig) -> Architecture:
    if not config.is_transformer:
        raise UserError(f"llama.cpp does not support model.backbone={config.backbone}. Use --format stablehlo.")
    if config.model_type != "decoder":
        description = MODEL_TYPES[config.model_type].description
        raise UserError(f"GGUF export is for decoders, but this model is {description}. Use another --format.")
    architecture = get_architecture(build_hf_config(config, next_sentence=False, pad_token_id=0))
    if not architecture.gguf_modules:
        raise UserError(f"GGUF export does not support the {architecture.model_type} architecture. Use --format hf.")
    for key, expected in architecture.gguf_required_config.items():
        if (value := getattr(config, key)) != expected:
            raise UserError(f"llama.cpp requires model.{key}={expected} for this model, not {value}. Use --format hf.")
    return architecture


def _write_config(writer: gguf.GGUFWriter, config: ResolvedModelConfig, dtype: str) -> None:
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{dtype.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(config.layers)
    writer.add_context_length(config.max_positions)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.mlp_dim)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.num_kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    if config.positions == "learned":
        writer.add_layer_norm_eps(config.norm_eps)
    else:
        writer.add_layer_norm_rms_eps(config.norm_eps)
        writer.add_rope_freq_base(config.rope_theta)
        writer.add_rope_dimension_count(config.head_dim)


@dataclass(frozen=True)
class _TensorCodec:
    """Converts tensors to and from their quantized GGUF form."""

    dtype: str
    interleaved_head_dim: int | None
    """The head size, if the query and key features must be interleaved (`Architecture.gguf_interleaves_rope`)."""

    def get_ggml_type(self, mapping: TensorMapping) -> GGMLQuantizationType:
        if len(mapping.shape) == 1 or mapping.name.startswith("position"):
            return GGMLQuantizationType.F32
        is_quantized = self.dtype == "q8_0" and mapping.shape[-1] % Q8_BLOCK_SIZE == 0
        return GGMLQuantizationType.Q8_0 if is_quantized else GGMLQuantizationType.F16

    def encode(self, mapping: TensorMapping, array: np.ndarray) -> np.ndarray:
        permuted = np.ascontiguousarray(self._permute_features(mapping, array, (2, -1)))
        return gguf.quantize(permuted, self.get_ggml_type(mapping))

    def decode(self, mapping: TensorMapping, data: np.ndarray) -> np.ndarray:
        return self._permute_features(mapping, gguf.dequantize(data, self.get_ggml_type(mapping)), (-1, 2))

    def _permute_features(self, mapping: TensorMapping, array: np.ndarray, head_shape: tuple[int, int]) -> np.ndarray:
        """View the rows of each query or key head as `head_shape`, and transpose them."""
        if not self.interleaved_head_dim or not mapping.name.endswith(("attn_q.weight", "attn_k.weight")):
            return array
        heads = array.reshape(len(array) // self.interleaved_head_dim, *head_shape, array.shape[1])
        return heads.swapaxes(1, 2).reshape(array.shape)


def _verify_export(source: ModelSource, path: Path, mappings: list[TensorMapping], codec: _TensorCodec) -> None:
    """Read the file back, and compare its logits with those of the source, quantized in the same way."""
    reader = gguf.GGUFReader(path)
    expected_tokens = build_token_list(source.tokenizer, source.config.vocab_size)
    verification.assert_equal("tokens", reader.fields[gguf.Keys.Tokenizer.LIST].contents(), expected_tokens)
    stored_data = {tensor.name: tensor.data for tensor in reader.tensors}

    def decode_params(names: Collection[str], get_data: Callable[[TensorMapping], np.ndarray]) -> Params:
        params: dict[str, np.ndarray] = {}
        for mapping in mappings:
            if mapping.param_names[0] in names:
                array = codec.decode(mapping, get_data(mapping))
                index = (slice(None),) * array.ndim
                params |= {name: mapping.read_param(name, index, array.__getitem__) for name in mapping.param_names}
        return jax.device_put(params)

    def quantize_params(params: Params) -> Params:
        arrays = jax.device_get(params)
        return decode_params(params, lambda mapping: codec.encode(mapping, mapping.build_tensor(arrays)))

    exported = replace(source, read_params=partial(decode_params, get_data=lambda mapping: stored_data[mapping.name]))
    token_ids = verification.create_probe_tokens(source)
    expected = verification.compute_logits_by_layer(source, token_ids, quantize_params)
    verification.assert_logits_close(verification.compute_logits_by_layer(exported, token_ids), expected)
