"""The base class of pretraining objectives, whose rows are built from windows of a token store."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar, Self

import numpy as np

from pretrain.config.model import ModelType
from pretrain.config.objective import DEFAULT_MASK_RATE, BaseObjectiveConfig, ObjectiveConfig
from pretrain.data.pretraining.order import OrderSpec
from pretrain.data.pretraining.sampler import Window, WindowSampler
from pretrain.data.token_store.shards import Shard
from pretrain.data.tokenization.base import Tokenizer
from pretrain.errors import UserError
from pretrain.tasks.base import RowDataset, Task
from pretrain.utils.batch import Batch
from pretrain.utils.files import is_gcs_path
from pretrain.utils.prng import derive_key, generate_bits

MAX_CONCURRENT_ROWS = 64
EVALUATION_SEED = 0  # Validation masks and sentence pairs are the same in every run, so that runs are comparable.

RowBuilder = Callable[[Sequence[Window], np.ndarray], Batch]
"""Pure function from windows, and one PRNG key per window, to a batch."""


class Objective(Task):
    """A pretraining task, which also defines how windows of tokens become rows.

    The first line of a subclass's docstring is its entry in `pretrain list objectives`.
    """

    model_type: ClassVar[ModelType]
    """The type of model that the objective trains."""
    Config: ClassVar[type[BaseObjectiveConfig]] = BaseObjectiveConfig
    """The `objective.*` keys that apply. Setting any other key is an error."""
    label_keys: tuple[str, ...] = ("targets",)
    """The batch keys that hold labels. Positions with IGNORE_INDEX do not contribute to any metric."""

    def __init__(self, config: ObjectiveConfig, tokenizer: Tokenizer, seq_len: int) -> None:
        self.config, self.tokenizer, self.seq_len = config, tokenizer, seq_len
        self.stride = seq_len
        """Number of stored tokens that one row consumes."""

    def create_dataset(
        self,
        sources: Sequence[Sequence[Shard]],
        seed: int,
        weights: Sequence[float] | None = None,
        history: Sequence[OrderSpec] = (),
    ) -> RowDataset:
        """Create the dataset of this objective's rows.

        Args:
            sources: The shards of each data source.
            seed: Determines the order of the rows and all randomness within them, such as masks.
            weights: The mixture weight of each source. By default, sources are weighted by size.
            history: What the runs that this one continues trained on. Those windows come last.
        """
        sampler = WindowSampler(sources, self.stride, seed, weights, history)
        row_builder, key = self.create_row_builder(sampler), derive_key(seed, "rows")

        def build_rows(row_indices: np.ndarray) -> Batch:
            return row_builder(sampler.locate_windows(row_indices), generate_bits(key, row_indices))

        def build_rows_concurrently(row_indices: np.ndarray) -> Batch:
            """Build each row on its own thread, to overlap the latency of requests to a bucket."""
            with ThreadPoolExecutor(MAX_CONCURRENT_ROWS) as pool:
                rows = list(pool.map(build_rows, row_indices[:, None]))
            return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}

        is_remote = any(is_gcs_path(shard.prefix) for shard in sampler.shards)
        max_segments = self.get_max_segments(sampler)
        return RowDataset(len(sampler), build_rows_concurrently if is_remote else build_rows, max_segments)

    def get_max_segments(self, sampler: WindowSampler) -> int:
        """Return an upper bound on the number of segments in a row."""
        return sampler.max_segments_per_row

    def create_validation_objective(self) -> Self:
        """Return this objective with the default `mask_rate`, so that validation losses are comparable across runs."""
        return type(self)(self.config.model_copy(update={"mask_rate": DEFAULT_MASK_RATE}), self.tokenizer, self.seq_len)

    @classmethod
    def validate_config(cls, config: ObjectiveConfig) -> None:
        """Raise UserError if a key that is not in `Config` differs from its default."""
        if unused := config.model_dump(exclude=set(cls.Config.model_fields), exclude_defaults=True):
            raise UserError(f"objective.{next(iter(unused))} has no effect on the {config.name} objective. Remove it.")

    @staticmethod
    def get_target_fraction(config: ObjectiveConfig) -> float:
        """Return the number of positions that need vocabulary logits, as a fraction of `seq_len`."""
        return 1.0

    def validate_dataset(self, dataset: RowDataset) -> None:
        """Raise UserError if the objective cannot learn from the training data."""

    @abstractmethod
    def create_row_builder(self, sampler: WindowSampler) -> RowBuilder:
        """Return the function that turns windows of `sampler` into rows."""
