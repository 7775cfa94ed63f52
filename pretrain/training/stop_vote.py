"""Agreement between processes on the step at which training stops."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


class StopVote:
    """All-reduce of a per-process stop flag, so that all processes stop at the same `poll_stop` call.

    Attributes:
        should_stop: The result of the latest `poll_stop` call.
    """

    def __init__(self, mesh: Mesh, is_stop_requested: Callable[[], bool]) -> None:
        self._is_stop_requested = is_stop_requested
        self._sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._reduce_max = jax.jit(jnp.max, out_shardings=NamedSharding(mesh, PartitionSpec()))
        self._pending_result: jax.Array | None = None
        self.should_stop = False

    def poll_stop(self) -> bool:
        """Submit this process's flag, and return whether any process has requested a stop.

        With several processes, the result is that of the previous call, so that the devices always have work queued.
        """
        if jax.process_count() == 1:
            self.should_stop = self._is_stop_requested()
        elif not self.should_stop:
            local_flag = np.array([self._is_stop_requested()], np.int32)
            flags = jax.make_array_from_callback((self._sharding.mesh.size,), self._sharding, lambda _: local_flag)
            previous_result, self._pending_result = self._pending_result, self._reduce_max(flags)
            self.should_stop = previous_result is not None and bool(np.asarray(previous_result))
        return self.should_stop
