"""`pretrain.load` and the `Model` that it returns."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np

from pretrain.config.loading import Overrides, parse_overrides
from pretrain.conversion.source import ModelSource
from pretrain.data.tokenization.unknown_tokens import check_unknown_tokens
from pretrain.evaluation.heads import evaluate_labeled_files
from pretrain.evaluation.perplexity import evaluate_text
from pretrain.evaluation.word_vectors import evaluate_word_vectors
from pretrain.inference.head_pipeline import HeadPipeline, PredictionInputs
from pretrain.inference.inspection import compute_attention_maps, compute_logits
from pretrain.inference.loading import ModelName, open_model
from pretrain.inference.text_generator import Prompt, TextGenerator, validate_token_ids
from pretrain.models.backbone import TOKEN_EMBEDDING_PATH
from pretrain.sharding.mesh import create_local_mesh
from pretrain.tasks.heads.base import Prediction
from pretrain.tasks.heads.registry import Plugins
from pretrain.utils.files import DataPaths
from pretrain.utils.hashing import compute_fingerprint
from pretrain.utils.progress import ProgressCallback, ignore_progress


class Model:
    """A trained model, loaded in fp32 on one device of this process.

    Attributes:
        config: The model config.
        tokenizer: The tokenizer.
        weights: The parameters, by path.
        module: The Flax module, bound to `weights`.
        source: The stored model and its metadata.
        is_base_decoder: Whether it is a decoder without a head, whose generated text continues the prompt.
    """

    def __init__(self, source: ModelSource, plugins: Plugins = ()) -> None:
        self.source, self.config, self.tokenizer = source, source.config, source.tokenizer
        self.is_base_decoder = self.config.model_type == "decoder" and not source.head_metadata
        self._mesh, self._plugins = create_local_mesh(), plugins
        self.weights = source.load(mesh=self._mesh)
        self.module = source.abstract_model.bind(self.weights)
        self._generator = TextGenerator(source, self.weights)
        self._pipelines: dict[str, HeadPipeline] = {}

    @property
    def head(self) -> str | None:
        """The name of the fine-tuning head, or None for a pretrained model."""
        return self.source.head_metadata.head_name if self.source.head_metadata else None

    def compute_fingerprint(self) -> str:
        """Return a hash of everything that determines the model's outputs."""
        metadata = self.source.head_metadata.to_dict() if self.source.head_metadata else None
        parts = self.tokenizer.fingerprint, self.config.model_dump(), metadata, self.source.training_seq_len
        return compute_fingerprint(self.source.compute_fingerprint(), *parts)

    def token_vectors(self) -> np.ndarray:
        """Return the token embedding matrix [vocab, width], in the order of `tokenizer.pieces`."""
        return np.asarray(self.weights[TOKEN_EMBEDDING_PATH])[: self.tokenizer.vocab_size]

    def encode(self, text: Prompt) -> list[int]:
        """Return the token ids of `text`, with the special tokens that the exported tokenizer adds.

        For a conversation, as `generate` takes it, they are those of the chat template with its generation prompt.
        """
        ids = self.source.encode_text(text) if isinstance(text, str) else self._generator.encode_prompt(text)
        check_unknown_tokens(self.tokenizer, [ids], "Text", strict=False)
        return ids

    def logits(self, text: str | Sequence[int], target: str | Sequence[int] = ()) -> np.ndarray:
        """Compute the logits for one input.

        Args:
            text: A text, or token ids to which no special tokens are added. For an encoder-decoder, the source. For
                an image classifier, an image or its path.
            target: For an encoder-decoder, the target text or its token ids.

        Returns:
            Logits [length, vocab]; [target length + 1, vocab] for an encoder-decoder; [labels] for an image
            classifier.

        Raises:
            UserError: If the input is invalid, or the model is neither a language model nor an image classifier.
        """
        return compute_logits(self.source, self.module, text, target)

    def attention(self, text: str) -> np.ndarray:
        """Return the attention weights [layers, heads, queries, keys] over the tokens of `encode(text)`."""
        return compute_attention_maps(self.source, self.weights, validate_token_ids(self.config, self.encode(text)))

    @overload
    def generate(self, prompt: Prompt, **sampling: Any) -> str: ...
    @overload
    def generate(self, prompt: list[str] | list[dict[str, Any]], **sampling: Any) -> list[str]: ...
    def generate(self, prompt: Prompt | Sequence[Prompt], **sampling: Any) -> str | list[str]:
        """Generate text for a prompt, or for each of a list of prompts.

        Args:
            prompt: The text to continue. For an instruction-tuned model, a user message. For an encoder-decoder, the
                source. For an encoder, a text with [MASK] tokens. For a decoder with a chat template, it may also be a
                conversation, such as `{"messages": [...], "tools": [...]}`.
            **sampling: `max_tokens`, `temperature` (0 is greedy), `top_k`, `top_p`, `seed`, `beams`,
                `length_penalty` and `dtype`.

        Returns:
            The generated text without the prompt or, for an encoder, the prompt with its masks filled in.

        Raises:
            UserError: If the model does not generate text, or if a prompt or an option is invalid.
        """
        if isinstance(prompt, str | Mapping):
            return "".join(self.stream(prompt, **sampling))
        steps = self._generator.stream_text(prompt, sampling) if prompt else ()
        return ["".join(chunks) for chunks in zip(*steps, strict=True)]

    def stream(self, prompt: Prompt, **sampling: Any) -> Iterator[str]:
        """Yield the text of `generate` in chunks, as it is generated."""
        return (chunk for [chunk] in self._generator.stream_text([prompt], sampling) if chunk)

    def evaluate(
        self, data: DataPaths, overrides: Overrides = (), *, progress: ProgressCallback = ignore_progress
    ) -> dict[str, float]:
        """Compute evaluation metrics.

        Args:
            data: Labeled examples for a fine-tuned model, raw text for a language model, or an analogy or word
                similarity file for a word embedding model.
            overrides: Config overrides, such as `batch_size`, `seq_len` or `data.*`.
            progress: Receives progress updates.
        """
        if self.source.head_metadata:
            return evaluate_labeled_files(self._get_pipeline(overrides), data, progress)
        if self.config.model_type == "word-embedding":
            return evaluate_word_vectors(self.tokenizer, self.token_vectors(), data, overrides)
        return evaluate_text(self.source, self.weights, self._mesh, data, overrides, progress)

    def predict(
        self, data: PredictionInputs, overrides: Overrides = (), *, progress: ProgressCallback = ignore_progress
    ) -> list[Prediction]:
        """Return a fine-tuned model's prediction for each example.

        Args:
            data: A path, or a list of texts, of images, or of dicts keyed by field name.
            overrides: Config overrides, such as `batch_size`, `columns.*` or `head.*`.
            progress: Receives progress updates.
        """
        return list(self.iterate_predictions(data, overrides, progress=progress))

    def iterate_predictions(
        self, data: PredictionInputs, overrides: Overrides = (), *, progress: ProgressCallback = ignore_progress
    ) -> Iterator[Prediction]:
        """Yield the results of `predict` one at a time."""
        return self._get_pipeline(overrides).predict(data, progress)

    def _get_pipeline(self, overrides: Overrides) -> HeadPipeline:
        """Return the pipeline for `overrides`. It is cached, so that a repeated call does not recompile."""
        values = parse_overrides(overrides)
        if repr(values) not in self._pipelines:
            self._pipelines[repr(values)] = HeadPipeline(self.source, self.weights, self._mesh, values, self._plugins)
        return self._pipelines[repr(values)]


def load(model: ModelName, step: int | None = None, *, plugins: Plugins = ()) -> Model:
    """Load a trained model for inference. In a multi-process job, any process may call it on its own.

    Args:
        model: A run directory, a Hugging Face directory or a Hub name.
        step: The step of a run's checkpoint. Default: the latest, or the best for a fine-tuning run.
        plugins: Python files that register heads.

    Raises:
        UserError: If `model` is not a model, or has no checkpoint of `step`.
    """
    return Model(open_model(model, step), plugins)
