"""Writes any model as a StableHLO function of its parameters and of token ids or pixels."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from pretrain.conversion import verification
from pretrain.conversion.atomic_output import create_directory_atomically
from pretrain.conversion.generation_config import GENERATION_FILE
from pretrain.conversion.safetensors_io import SafetensorsReader, write_shards
from pretrain.conversion.source import ModelSource, read_by_layer
from pretrain.data.readers.images import PatchGrid
from pretrain.data.tokenization.loading import load_tokenizer
from pretrain.kernels import crf
from pretrain.kernels.attention.reference import compute_attention
from pretrain.kernels.types import KernelSet
from pretrain.models.params import Params
from pretrain.models.task_model import TaskModel
from pretrain.models.types import ComputeConfig, ModelInputs
from pretrain.utils.files import write_json

PROGRAM_FILE = "model.jaxexport"
MLIR_FILE = "model.mlir"


def export_stablehlo(source: ModelSource, output_directory: Path, max_shard_bytes: float) -> None:
    """Write the serialized program, its MLIR text, the tokenizer and the parameters, and verify the program.

    The parameters are an argument and not constants, because a serialized program is limited to 2 GB.
    """
    config = source.config
    abstract_model = source.build_abstract_model(ComputeConfig(kernels=KernelSet(attention=compute_attention)))
    input_specs = _build_input_specs(source)

    def logits(weights: Params, *rows: jax.Array) -> jax.Array:  # these three names appear in the exported program
        arguments = dict(zip(input_specs, rows, strict=True))
        model = abstract_model.bind(weights)
        if config.image_size:
            grid = PatchGrid(config.image_size, config.patch_size)
            inputs = ModelInputs.from_tokens(grid.extract_patches(arguments["pixels"]))
        else:
            inputs = _build_model_inputs(arguments["tokens"], arguments["mask"], arguments.get("types"))
        if config.encoder_layers:
            inputs = _build_model_inputs(arguments["target_tokens"], arguments["target_mask"])._replace(source=inputs)
        outputs = model.compute_outputs(model.backbone(inputs).hidden, inputs.segments)
        return _decode_tags(model, outputs, arguments["word_starts"]) if "word_starts" in arguments else outputs

    params = {name: jax.ShapeDtypeStruct(spec.shape, jnp.float32) for name, spec in abstract_model.param_specs.items()}
    with _disable_source_locations():
        program = jax.export.export(jax.jit(logits), platforms=("cpu", "cuda", "tpu"))(params, *input_specs.values())

    with create_directory_atomically(output_directory) as directory:
        (directory / PROGRAM_FILE).write_bytes(program.serialize())
        (directory / MLIR_FILE).write_text(program.mlir_module())
        source.tokenizer.save(directory / "tokenizer")
        if config.causal and not source.readout:
            stop_tokens = {"eos_token_id": list(source.stop_token_ids)}
            write_json(directory / GENERATION_FILE, source.generation_config | stop_tokens)
        groups = zip(params, read_by_layer(source, ((name,) for name in params)), strict=True)
        write_shards(((name, arrays[name]) for name, arrays in groups), directory, max_shard_bytes)
        _verify_export(source, directory, list(input_specs))


def _build_input_specs(source: ModelSource) -> dict[str, jax.ShapeDtypeStruct]:
    """Return the program's arguments after the parameters, in order, with symbolic batch size and lengths."""
    config = source.config
    constraints = [] if config.image_size else [f"length <= {config.max_positions}"]
    if config.encoder_layers:
        constraints.append(f"target <= {config.max_positions}")
    batch, length, target = jax.export.symbolic_shape("batch, length, target", constraints=constraints)
    if config.image_size:
        specs = {"pixels": jax.ShapeDtypeStruct((batch, config.image_size, config.image_size, 3), jnp.uint8)}
    else:
        specs = dict.fromkeys(["tokens", "mask"], jax.ShapeDtypeStruct((batch, length), jnp.int32))
        if config.token_types > 1:
            specs["types"] = specs["tokens"]
        if source.readout and source.readout.crf:
            specs["word_starts"] = specs["tokens"]
    if config.encoder_layers:
        specs |= dict.fromkeys(["target_tokens", "target_mask"], jax.ShapeDtypeStruct((batch, target), jnp.int32))
    return specs


def _build_model_inputs(tokens: jax.Array, mask: jax.Array, types: jax.Array | None = None) -> ModelInputs:
    return ModelInputs(tokens, jnp.maximum(jnp.cumsum(mask, axis=1) - 1, 0), mask, types)


def _decode_tags(model: TaskModel, emissions: jax.Array | np.ndarray, word_starts: jax.Array | np.ndarray) -> jax.Array:
    """Return the CRF's most probable tags. `word_starts` [batch, length] is 1 at the first token of each word."""
    counts = jnp.cumsum(word_starts, axis=1)
    flags = crf.IN_SEQUENCE + crf.SEQUENCE_START * (counts == 1) + crf.SEQUENCE_END * (counts == counts[:, -1:])
    return crf.decode_viterbi(jnp.asarray(emissions), model.get_transition_scores(), word_starts * flags)


@contextmanager
def _disable_source_locations() -> Iterator[None]:
    """Keep JAX from recording this machine's source file paths in the program."""
    previous_limit = jax.config.values["jax_traceback_in_locations_limit"]
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        yield
    finally:
        jax.config.update("jax_traceback_in_locations_limit", previous_limit)


def _verify_export(source: ModelSource, directory: Path, input_names: list[str]) -> None:
    tokenizer = load_tokenizer(directory)
    for text in verification.PROBE_TEXTS:
        verification.assert_equal("token ids", tokenizer.encode(text), source.tokenizer.encode(text))
    token_ids = verification.create_probe_tokens(source)
    ones = np.ones_like(token_ids)  # for the masks and the word starts
    inputs = {"tokens": token_ids, "target_tokens": token_ids, "types": np.zeros_like(token_ids)}
    if source.config.image_size:
        inputs["pixels"] = verification.create_probe_image(source.config.image_size)
    expected = verification.compute_logits_by_layer(source, token_ids)
    if "word_starts" in input_names:
        expected = np.asarray(_decode_tags(source.abstract_model.bind(source.load(["transitions"])), expected, ones))
    reader = SafetensorsReader(directory)
    params = {name: reader.read_tensor(name) for name in reader.shapes}
    program = jax.export.deserialize(bytearray((directory / PROGRAM_FILE).read_bytes()))
    actual = program.call(params, *(inputs.get(name, ones) for name in input_names))
    verification.assert_logits_close(np.asarray(actual), expected)
