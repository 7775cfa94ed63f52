"""Opens a Hugging Face model directory, validating its config and tensor shapes before any parameter is loaded."""

import re
from functools import partial
from pathlib import Path

import jax
import numpy as np

from pretrain.config.base import build_config
from pretrain.config.model import ResolvedModelConfig
from pretrain.conversion.architectures.registry import ARCHITECTURES, get_architecture
from pretrain.conversion.generation_config import GENERATION_FILE, get_eos_token_ids, read_generation_config
from pretrain.conversion.huggingface.heads import HEAD_KEY, read_head_metadata
from pretrain.conversion.huggingface.image_processor import PROCESSOR_FILE, read_image_processor
from pretrain.conversion.huggingface.sentence_transformers import MODULE_FILE_PATTERNS, read_max_seq_length
from pretrain.conversion.safetensors_io import WEIGHT_FILE_PATTERNS, SafetensorsReader
from pretrain.conversion.source import AbstractParams, ModelSource
from pretrain.conversion.tensor_mapping import TensorMapping
from pretrain.data.tokenization.loading import TOKENIZER_FILES, load_tokenizer
from pretrain.data.tokenization.word_level import create_empty_tokenizer
from pretrain.errors import UserError
from pretrain.models.backbone import TOKEN_EMBEDDING_PATH
from pretrain.models.factory import build_abstract_model
from pretrain.models.params import Params
from pretrain.utils.files import read_json
from pretrain.utils.hashing import compute_fingerprint, hash_file

CONFIG_FILE_PATTERNS = ("config.json", GENERATION_FILE, PROCESSOR_FILE, *MODULE_FILE_PATTERNS)
HUB_FILE_PATTERNS = (*CONFIG_FILE_PATTERNS, *TOKENIZER_FILES, *WEIGHT_FILE_PATTERNS)
# Buffers that old `transformers` versions saved, a pooler that no head uses, and a bias that T5 never used.
_IGNORED_TENSORS = re.compile(
    r"(position_ids|token_type_ids|\.attn\.(masked_)?bias|inv_freq|pooler\.dense\.\w+"
    r"|EncDecAttention\.relative_attention_bias\.weight)$"
)
_BASE_MODEL_PREFIXES = "|".join(architecture.base_model_prefix for architecture in ARCHITECTURES.values())


def open_huggingface_model(directory: Path, *, use_version_1: bool = False) -> ModelSource:
    """Open a directory in the format of `save_pretrained`. Parameters are read on demand, one shard at a time.

    `use_version_1` is passed to `load_tokenizer`.

    Raises:
        UserError: If the architecture or a config value is unsupported, or the tensors do not match `config.json`.
    """
    hf_config = read_json(directory / "config.json")
    architecture = get_architecture(hf_config)
    if architecture.is_vision:
        hf_config |= read_image_processor(directory, hf_config)
    config = build_config(ResolvedModelConfig, architecture.from_hf_config(hf_config))
    reader = SafetensorsReader(directory)
    stored_names = {_normalize_name(name): name for name in reader.shapes}
    if architecture.has_untied_output(hf_config, stored_names):
        config = config.model_copy(update={"tie_embeddings": False})
    tokenizer = load_tokenizer(directory, use_version_1=use_version_1) if config.has_text else create_empty_tokenizer()
    generation_config = read_generation_config(directory, hf_config)
    start_id, pad_id = generation_config.get("decoder_start_token_id"), tokenizer.special_ids.pad
    if config.encoder_layers and start_id not in (None, pad_id):
        raise UserError(f"{directory} sets decoder_start_token_id={start_id}. It must be the padding token, {pad_id}.")
    metadata = read_head_metadata(directory, hf_config, config, tokenizer, "pooler.dense.weight" in stored_names)
    readout = metadata.readout if metadata else None
    if not readout and not config.has_text:
        class_names = hf_config.get("architectures")
        raise UserError(f"{directory} contains a {class_names}, not a ViTModel or a ViTForImageClassification.")
    next_sentence = "cls.seq_relationship.weight" in stored_names and not readout
    abstract_model = build_abstract_model(config, next_sentence=next_sentence, readout=readout)
    mappings = architecture.list_mappings(hf_config, abstract_model, readout)
    # The files of a tied model may contain the embedding, the output matrix, or both.
    stored_tensors = _match_tensors(mappings, stored_names, reader, config.tie_embeddings, directory)
    if tokenizer.vocab_size > config.vocab_size:
        raise UserError(f"{directory} has {tokenizer.vocab_size} tokens, but embeddings for only {config.vocab_size}.")

    def read_params(abstract_params: AbstractParams) -> Params:
        params: Params = {}
        for name, abstract_array in abstract_params.items():
            mapping, stored_name = stored_tensors[name]
            read_shard = partial(mapping.read_param, name, read_slice=partial(reader.read_tensor, stored_name))
            params[name] = jax.make_array_from_callback(abstract_array.shape, abstract_array.sharding, read_shard)
        return params

    return ModelSource(
        config,
        next_sentence,
        tokenizer,
        directory,
        read_params,
        compute_fingerprint=lambda: compute_fingerprint([hash_file(path) for path in reader.paths]),
        eos_token_ids=get_eos_token_ids(generation_config),
        training_seq_len=read_max_seq_length(directory) or hf_config.get(HEAD_KEY, {}).get("seq_len"),
        head_metadata=metadata,
        generation_config=generation_config,
    )


def _normalize_name(tensor_name: str) -> str:
    """Remove the parts of a tensor name that depend on the class and the `transformers` version that saved it."""
    name = re.sub(rf"^({_BASE_MODEL_PREFIXES})\.(?!layer\.)", "", tensor_name)
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))


def _match_tensors(
    mappings: list[TensorMapping], stored_names: dict[str, str], reader: SafetensorsReader, is_tied: bool, path: Path
) -> dict[str, tuple[TensorMapping, str]]:
    """Return each parameter's mapping and stored tensor name. Of two tensors for a parameter, the later one is used."""
    matches: dict[str, tuple[TensorMapping, str]] = {}
    for mapping in mappings:
        if not (name := stored_names.get(_normalize_name(mapping.name))):
            continue
        if reader.shapes[name] != mapping.shape:
            raise UserError(f"{path}: {name} has shape {reader.shapes[name]}, but config.json implies {mapping.shape}.")
        if mapping.param_names[0] in matches and (is_tied or mapping.param_names == (TOKEN_EMBEDDING_PATH,)):
            _, tied_name = matches[mapping.param_names[0]]
            if not np.array_equal(reader.read_tensor(name), reader.read_tensor(tied_name)):
                raise UserError(f"{path}: {name} differs from {tied_name}, but they are tied (tie_word_embeddings).")
        matches |= dict.fromkeys(mapping.param_names, (mapping, name))
    if missing := [mapping.name for mapping in mappings if mapping.param_names[0] not in matches]:
        raise UserError(
            f"{path} is missing {len(missing)} tensor(s), such as {missing[0]}. The files are incomplete, "
            "or config.json names a different class than the one that saved them."
        )
    expected = {_normalize_name(mapping.name) for mapping in mappings}
    extra = [name for key, name in stored_names.items() if key not in expected and not _IGNORED_TENSORS.search(name)]
    if extra:
        raise UserError(f"{path} has {len(extra)} tensor(s) that config.json does not imply, such as {extra[0]}.")
    return matches
