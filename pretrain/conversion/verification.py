"""Checks that compare an export with its source before the export is committed."""

from collections.abc import Callable
from operator import attrgetter

import jax
import numpy as np

from pretrain.conversion.source import ModelSource, get_layer_index
from pretrain.data.readers.images import PatchGrid
from pretrain.errors import PretrainError
from pretrain.models.params import Params
from pretrain.models.types import EncoderOutput, ModelInputs

PROBE_TEXTS = (
    "The quick brown fox doesn't jump over 12 lazy dogs.",
    "def f(x):\n    if x:\n\t\treturn  x\n\n",
    " Їжак, ёжик и ђак — 🦔 漢字 naïve",
)
MAX_PROBE_LENGTH = 48
LOGIT_TOLERANCE = 1e-4  # relative to the largest absolute logit


def create_probe_tokens(source: ModelSource) -> np.ndarray:
    """Return [1, length] token ids: the highest id of the vocabulary, followed by the probe texts."""
    token_ids = [source.tokenizer.vocab_size - 1, *source.tokenizer.encode(" ".join(PROBE_TEXTS))]
    length = min(MAX_PROBE_LENGTH, source.config.max_positions)
    return np.array([source.add_special_tokens(token_ids)[:length]], np.int32)


def create_probe_image(image_size: int) -> np.ndarray:
    """Return a fixed random uint8 image of shape [1, image_size, image_size, 3]."""
    return np.random.default_rng(0).integers(0, 256, (1, image_size, image_size, 3), np.uint8)


def compute_logits_by_layer(
    source: ModelSource, token_ids: np.ndarray, transform_params: Callable[[Params], Params] = dict
) -> np.ndarray:
    """Run the forward pass with only one block's parameters in memory at a time.

    Args:
        source: The model.
        token_ids: [batch, length]. An encoder-decoder receives them in both stacks. An image encoder receives the
            probe image instead.
        transform_params: Applied to each group of loaded parameters, for example to round them.

    Returns:
        The logits of a language model, [batch, length, vocab], or the outputs of a fine-tuned model's readout.
    """
    config, param_names = source.config, list(source.abstract_model.param_specs)
    non_block_names = [name for name in param_names if get_layer_index(name) is None]
    model = source.abstract_model.bind(transform_params(source.load(non_block_names)))

    def run_stack(path: str, inputs: ModelInputs, encoder_output: EncoderOutput | None) -> jax.Array:
        get_stack = attrgetter(path)
        stack = get_stack(model)
        stream = stack.embed(model.backbone.embed_tokens(inputs), inputs)
        layer_inputs = stack.build_layer_inputs(inputs, encoder_output)
        for index in range(stack.config.layers):
            prefix = f"{path}.blocks.{index % stack.config.num_distinct_layers}."
            params = transform_params(source.load(name for name in param_names if name.startswith(prefix)))
            stream, _, _ = get_stack(source.abstract_model.bind(params)).apply_layer(index, stream, layer_inputs)
            del params  # free this block before the next one is loaded
        return stack.apply_final_norm(stream)

    inputs = ModelInputs.from_tokens(token_ids)
    if config.image_size:
        grid = PatchGrid(config.image_size, config.patch_size)
        inputs = ModelInputs.from_tokens(grid.extract_patches(create_probe_image(config.image_size)))
    encoder_output = None
    if config.encoder_layers:
        encoder_output = EncoderOutput(run_stack("backbone.encoder", inputs, None), inputs.segments)
        inputs = ModelInputs.from_tokens(token_ids)
    return np.asarray(model.compute_outputs(run_stack("backbone", inputs, encoder_output), inputs.segments))


def assert_equal(description: str, actual: object, expected: object) -> None:
    """Raise a PretrainError if the export's value differs from the source's."""
    if actual != expected:
        raise PretrainError(f"Export verification failed: the {description} differ from the source. Nothing was saved.")


def assert_logits_close(actual: np.ndarray, expected: np.ndarray) -> None:
    """Raise a PretrainError if the logits differ by more than LOGIT_TOLERANCE, or are NaN."""
    error = abs(actual - expected).max() / abs(expected).max()
    assert_equal(f"logits (relative error {error:.1e}, limit {LOGIT_TOLERANCE:.0e})", error <= LOGIT_TOLERANCE, True)
