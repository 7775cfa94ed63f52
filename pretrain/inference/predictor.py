"""Batched forward passes and generation for a head, over any number of examples."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from pretrain.data.finetuning.packing import EncodedSequence, PackedRows, flatten_examples, pack_sequences
from pretrain.data.finetuning.sampler import PackedBatch
from pretrain.errors import PretrainError
from pretrain.generation.decode_state import Prompts
from pretrain.generation.generate import collect_sequences, generate_ids
from pretrain.kernels.cpu.runtime import COMPILER_OPTIONS
from pretrain.models.abstract_model import AbstractModel
from pretrain.models.params import Params
from pretrain.planner.strategy import ExecutionPlan
from pretrain.sharding.global_batch import BatchLayout, DeviceBatch, get_batch_shard_count
from pretrain.sharding.hardware import get_length_multiple
from pretrain.tasks.heads.base import Head, Outputs
from pretrain.utils.integers import ceil_div, round_up_to_multiple, round_up_to_power_of_two
from pretrain.utils.iterators import prefetch_items
from pretrain.utils.progress import ProgressCallback, ProgressUpdate

SHORT_ROW_TOKEN_FRACTION = 0.9  # At least this fraction of the tokens is packed into short rows, for cheaper attention.


class Predictor:
    """Runs a head's model. Results do not depend on the batch size, the number of hosts or the other examples.

    Args:
        head: Defines the forward pass, the loss and the generation config.
        abstract_model: The model to bind parameters to.
        plan: The mesh and the maximum micro-batch size.
        per_token: Whether the model has one output per token, rather than one per sequence.
    """

    def __init__(self, head: Head, abstract_model: AbstractModel, plan: ExecutionPlan, per_token: bool) -> None:
        self.head, self.abstract_model, self.plan, self.per_token = head, abstract_model, plan, per_token
        replicated = NamedSharding(plan.mesh, PartitionSpec())
        self._step = jax.jit(
            self._run_batch, static_argnames="with_loss", out_shardings=replicated, compiler_options=COMPILER_OPTIONS
        )

    def run_forward(
        self, params: Params, examples: Sequence[Sequence[EncodedSequence]], progress: ProgressCallback, with_loss: bool
    ) -> tuple[list[Outputs], float | None]:
        """Return every example's outputs, on every host, and the mean loss or None.

        Raises:
            PretrainError: If an output is NaN or infinite.
        """
        sequences, example_indices = flatten_examples(examples)
        sequence_outputs: list[Any] = [None] * len(sequences)
        loss_sum, loss_count, done_count = 0.0, 0, 0
        with_loss &= not self.head.requires_global_batch  # Such a loss would depend on the batch.
        for rows, results in prefetch_items(self._dispatch_batches(params, sequences, example_indices, with_loss), 1):
            outputs, batch_loss_sum, batch_loss_count = jax.device_get(results)
            loss_sum, loss_count = loss_sum + float(batch_loss_sum), loss_count + int(batch_loss_count)
            done_count += sum(map(len, rows))
            if outputs is not None and not np.isfinite(outputs).all():
                raise PretrainError("The model's outputs are not finite. Retrain with a lower optimizer.learning_rate.")
            # The batch may have more rows than `rows`, and a row more outputs than sequences: both are padding.
            for row, row_outputs in zip(rows, () if outputs is None else outputs, strict=False):
                if self.per_token:
                    row_outputs = np.split(row_outputs, np.cumsum([len(sequences[index].ids) for index in row]))
                for index, output in zip(row, row_outputs, strict=False):
                    sequence_outputs[index] = output.copy()
            progress(ProgressUpdate("Predicting", done_count, len(sequences)))
        pairs = zip(sequences, sequence_outputs, strict=True)
        mean_loss = loss_sum / loss_count if loss_count else None
        return [list(islice(pairs, len(example))) for example in examples], mean_loss

    def generate(self, params: Params, prompts: Prompts, progress: ProgressCallback) -> list[Outputs]:
        """Return the token ids generated for each prompt, on every host. Prompts are batched by length."""
        config = self.head.generation_config
        assert config is not None, "The head must be generative."
        model, special_ids = self.abstract_model.bind(params), self.head.tokenizer.special_ids
        stop_ids = self.head.context.stop_token_ids or (special_ids.eos,)
        batch_size = min(self.head.context.batch_size, round_up_to_power_of_two(len(prompts)))
        batch_size = round_up_to_multiple(batch_size, get_batch_shard_count(self.plan.mesh))
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        generated: dict[int, list[int]] = {}
        for start in range(0, len(order), batch_size):
            progress(ProgressUpdate("Predicting", start, len(order)))
            indices = np.resize(order[start : start + batch_size], batch_size).tolist()  # Repeats fill the last batch.
            steps = generate_ids(model, [prompts[index] for index in indices], config, stop_ids, special_ids.pad)
            generated |= zip(indices, collect_sequences(steps, batch_size), strict=True)
        return [[(EncodedSequence(ids), np.array(ids, int))] for _, ids in sorted(generated.items())]

    def _dispatch_batches(
        self, params: Params, sequences: list[EncodedSequence], example_indices: list[int], with_loss: bool
    ) -> Iterator[tuple[PackedRows, Any]]:
        """Yield each batch's rows and its results, which the devices compute asynchronously."""
        shard_count = get_batch_shard_count(self.plan.mesh)
        for length, rows in _pack_by_length(sequences):
            max_rows = self.plan.strategy.get_max_micro_batch_size(length * sequences[0].source_length_ratio)
            batch_size = shard_count * min(max_rows, round_up_to_power_of_two(ceil_div(len(rows), shard_count)))
            layout = BatchLayout(self.plan.mesh, batch_size, 1)
            packed = PackedBatch(sequences, example_indices, rows, length)
            for index, start in enumerate(range(0, len(rows), batch_size)):
                batch = layout.build_host_batch(packed.collate_rows, index).to_device()
                yield rows[start : start + batch_size], self._step(params, self.head.frozen_params, batch, with_loss)

    def _run_batch(self, params: Params, frozen_params: Params, batch: DeviceBatch, with_loss: bool) -> tuple[Any, ...]:
        """Return the postprocessed outputs, the loss sum and the loss count of a batch of one micro-batch."""
        head, model = self.head, self.abstract_model.bind(params)
        batch = head.apply_frozen_model(frozen_params, {name: array[0] for name, array in batch.items()})
        outputs = head.forward(model, batch, None)
        loss_sum = head.compute_loss_sum(model, outputs, batch) if with_loss else 0.0
        loss_count = head.compute_metric_counts(batch)["loss"] if with_loss else 0
        return head.postprocess_outputs(model, outputs, batch), loss_sum, loss_count


def _pack_by_length(sequences: list[EncodedSequence]) -> Iterator[tuple[int, PackedRows]]:
    """Pack most sequences into short rows and the rest into long rows. Yield each row length with its rows."""
    lengths = np.array([sequence.packed_length for sequence in sequences])
    sorted_lengths = np.sort(lengths)
    cutoff = sorted_lengths[np.searchsorted(sorted_lengths.cumsum(), SHORT_ROW_TOKEN_FRACTION * lengths.sum())]
    min_length = max(get_length_multiple(), 64 if len(sequences) > 1 else 32)
    short_length, long_length = (round_up_to_power_of_two(int(size), min_length) for size in (cutoff, lengths.max()))
    for length, is_selected in ((short_length, lengths <= short_length), (long_length, lengths > short_length)):
        if len(indices := np.flatnonzero(is_selected)):
            yield length, [indices[row].tolist() for row in pack_sequences(lengths[indices].tolist(), length)]
