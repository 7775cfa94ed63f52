"""Writes a model directory that `transformers` loads with its standard classes."""

import json
import shutil
from functools import partial
from pathlib import Path

import jax
import tokenizers
from tokenizers.processors import TemplateProcessing

from pretrain.conversion import verification
from pretrain.conversion.architectures.base import HfConfig
from pretrain.conversion.architectures.registry import get_architecture
from pretrain.conversion.atomic_output import create_directory_atomically
from pretrain.conversion.generation_config import GENERATION_FILE, SAMPLING_KEYS
from pretrain.conversion.huggingface.config import build_hf_config
from pretrain.conversion.huggingface.heads import build_head_hf_config
from pretrain.conversion.huggingface.image_processor import write_image_processor
from pretrain.conversion.huggingface.importer import open_huggingface_model
from pretrain.conversion.huggingface.model_card import render_model_card
from pretrain.conversion.huggingface.sentence_transformers import write_modules
from pretrain.conversion.safetensors_io import write_shards
from pretrain.conversion.source import ModelSource
from pretrain.conversion.tensor_mapping import convert_tensors
from pretrain.data.tokenization.base import Tokenizer
from pretrain.data.tokenization.template import SpecialTokenTemplate
from pretrain.data.tokenization.template_files import CHAT_TEMPLATE_FILE, NAMED_TEMPLATE_DIRECTORY
from pretrain.utils.files import read_json, write_json


def export_huggingface(source: ModelSource, output_directory: Path, dtype: str, max_shard_bytes: float) -> None:
    """Write the config, tokenizer, safetensors shards and model card, and verify them by importing the result.

    Raises:
        UserError: If no `transformers` class can represent the model, or `output_directory` contains other files.
        PretrainError: If writing or verification fails. `output_directory` is then unchanged.
    """
    special_ids = source.tokenizer.special_ids
    hf_config = build_hf_config(source.config, source.has_next_sentence_head, special_ids.pad)
    eos_token_id = list(source.stop_token_ids) if len(source.stop_token_ids) > 1 else source.stop_token_ids[0]
    hf_config |= {"bos_token_id": special_ids.bos, "eos_token_id": eos_token_id, "dtype": dtype, "torch_dtype": dtype}
    if not source.config.causal:
        hf_config |= {"cls_token_id": special_ids.cls, "sep_token_id": special_ids.sep}
    hf_config |= build_head_hf_config(source, hf_config)
    mappings = get_architecture(hf_config).list_mappings(hf_config, source.abstract_model, source.readout)
    if hf_config.get("tie_word_embeddings"):  # store a parameter that has several tensor names under the first only
        mappings = list({mapping.param_names: mapping for mapping in reversed(mappings)}.values())[::-1]

    with create_directory_atomically(output_directory) as directory:
        write_json(directory / "config.json", hf_config)
        if source.config.has_text:
            _write_tokenizer(source, directory)
        else:
            write_image_processor(directory, source.config)
        if source.config.encoder_layers or (source.generation_config and source.config.causal and not source.readout):
            write_json(directory / GENERATION_FILE, _build_generation_config(source, hf_config))
        if source.readout and source.readout.kind == "embedding" and source.config.has_text:
            write_modules(source, source.readout, directory)
        converted = convert_tensors(source, mappings)
        tensors = ((mapping.name, array.astype(dtype, order="C")) for mapping, array in converted)
        write_shards(tensors, directory, max_shard_bytes)
        (directory / "README.md").write_text(render_model_card(source, hf_config))
        _verify_export(source, directory, dtype)


def _build_generation_config(source: ModelSource, hf_config: HfConfig) -> HfConfig:
    """Return the source's `generation_config` with all stop tokens, and the decoding keys of a seq2seq head."""
    token_keys = ("decoder_start_token_id" if source.config.encoder_layers else "bos_token_id", "pad_token_id")
    config = {key: hf_config[key] for key in token_keys} | source.generation_config
    config["eos_token_id"] = hf_config["eos_token_id"]
    if not source.config.encoder_layers or not source.head_metadata:
        return config
    head_config = source.head_metadata.head_config
    hf_keys = {"max_tokens": "max_new_tokens", "beams": "num_beams"}
    if head_config.get("beams", 1) > 1:
        hf_keys["length_penalty"] = "length_penalty"
    head_values = {hf_key: head_config[key] for key, hf_key in hf_keys.items() if key in head_config}
    if source.step is None:  # an imported model's own file may have been edited since its head was stored
        return head_values | config
    # A run was validated with its head's search, which replaces the decoding method that it inherited.
    replaced_keys = (
        *SAMPLING_KEYS,
        "do_sample",
        "max_length",
        "length_penalty",
        "early_stopping",
        "_from_model_config",
    )
    return {key: value for key, value in config.items() if key not in replaced_keys} | head_values


def _write_tokenizer(source: ModelSource, directory: Path) -> None:
    """Save the tokenizer with a post-processor that adds the model's special tokens."""
    tokenizer = source.tokenizer
    tokenizer.save(directory)
    backend = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    if not _has_expected_template(backend, source):
        backend.post_processor = _build_post_processor(tokenizer, source.template)
    serialized = json.loads(backend.to_str())
    mask_ids: list[int | None] = list(tokenizer.sentinel_ids) if source.config.encoder_layers else []
    if not source.config.causal:
        mask_ids = [tokenizer.special_ids.mask]
    for token in serialized["added_tokens"]:
        if token["id"] in mask_ids:
            token["lstrip"] = True  # a mask replaces a token, which includes its leading space
    (directory / "tokenizer.json").write_text(json.dumps(serialized))

    type_names = ["token_type_ids"] if source.config.token_types > 1 else []
    input_names = ["input_ids", *type_names, "attention_mask"]
    tokenizer_config = read_json(directory / "tokenizer_config.json")
    tokenizer_config |= {"model_input_names": input_names, "model_max_length": source.max_input_length}
    if source.readout:
        tokenizer_config["split_special_tokens"] = True
        (directory / CHAT_TEMPLATE_FILE).unlink(missing_ok=True)  # sentence-transformers would apply it
        shutil.rmtree(directory / NAMED_TEMPLATE_DIRECTORY, ignore_errors=True)
    elif mask_ids:  # mask tokens must be recognized in text, and transformers matches all special tokens or none
        tokenizer_config["split_special_tokens"] = False
    tokenizer_config.setdefault("pad_token", tokenizer.pieces[tokenizer.special_ids.pad])
    write_json(directory / "tokenizer_config.json", tokenizer_config)


def _has_expected_template(backend: tokenizers.Tokenizer, source: ModelSource) -> bool:
    template = SpecialTokenTemplate.from_backend(backend).limit_token_types(source.config.token_types)
    if source.config.causal and not source.readout:  # the model takes no text pairs
        return (template.prefix, template.suffix) == (source.template.prefix, source.template.suffix)
    return template == source.template


def _build_post_processor(tokenizer: Tokenizer, template: SpecialTokenTemplate) -> TemplateProcessing:
    token_ids = {*template.prefix, *template.separator, *template.suffix}
    special_tokens = [{"id": f"id{index}", "ids": [index], "tokens": [tokenizer.pieces[index]]} for index in token_ids]
    parts = (template.prefix, template.separator, template.suffix)
    prefix, separator, suffix = ([f"id{index}" for index in part] for part in parts)
    second_segment = [f"{name}:{int(template.has_token_types)}" for name in ("$B", *suffix)]
    return TemplateProcessing([*prefix, "$A", *suffix], [*prefix, "$A", *separator, *second_segment], special_tokens)


def _verify_export(source: ModelSource, directory: Path, dtype: str) -> None:
    """Compare the exported token ids and logits with those of the source, its parameters rounded to `dtype`."""
    if source.config.has_text:
        backend = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
        for text in verification.PROBE_TEXTS:
            verification.assert_equal("token ids", backend.encode(text).ids, source.encode_text(text))
    token_ids = verification.create_probe_tokens(source)
    round_params = partial(jax.tree.map, lambda array: array.astype(dtype).astype("float32"))
    expected = verification.compute_logits_by_layer(source, token_ids, round_params)
    actual = verification.compute_logits_by_layer(open_huggingface_model(directory), token_ids)
    verification.assert_logits_close(actual, expected)
