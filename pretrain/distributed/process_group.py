"""Host-side collective operations, built on an all-gather of JSON values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pretrain.errors import PretrainError, UserError, get_exit_status


@dataclass(frozen=True)
class ProcessGroup:
    """A group of processes. Every member must call the same methods in the same order.

    Attributes:
        index: The rank of this process.
        size: The number of processes.
        all_gather_json: Takes a JSON-serializable value and returns the value of every process, in rank order.
    """

    index: int = 0
    size: int = 1
    all_gather_json: Callable[[Any], list[Any]] = lambda value: [value]

    @property
    def is_primary(self) -> bool:
        return self.index == 0

    def barrier(self) -> None:
        """Block until every process has called this method."""
        self.all_gather_json(None)

    def run_on_all[T](self, function: Callable[[], T]) -> list[T]:
        """Call `function` on every process and return all results, which must be JSON-serializable.

        Raises:
            PretrainError: On every process, if `function` raised one on any process.
        """
        try:
            result = function()
        except PretrainError as error:
            self.all_gather_json([None, str(error), get_exit_status(error) == UserError.exit_status])
            raise
        outcomes = self.all_gather_json([result, None, False])
        for index, (_, message, is_user_error) in enumerate(outcomes):
            if message:
                error_class = UserError if is_user_error else PretrainError
                raise error_class(f"Process {index}: {message}" if index else message)
        return [outcome[0] for outcome in outcomes]

    def run_on_primary[T](self, function: Callable[[], T]) -> T:
        """Call `function` on process 0 only, and return its result (or raise its error) on every process."""
        return self.run_on_all(lambda: function() if self.is_primary else None)[0]  # type: ignore[return-value]

    def assert_same_on_all(self, values: Mapping[str, Any]) -> None:
        """Raise a UserError that names the first differing key, unless `values` is equal on all processes."""
        expected, *others = self.all_gather_json(dict(values))
        for index, actual in enumerate(others, 1):
            for key in expected | actual:
                if expected.get(key) != actual.get(key):
                    raise UserError(
                        f"The processes disagree on {key}: process 0 has {expected.get(key)}, and process {index} has "
                        f"{actual.get(key)}. Use the same command, files, devices and packages on every host."
                    )


SINGLE_PROCESS = ProcessGroup()
