"""Wrappers around private JAX APIs, kept in one module because they can change in any JAX release."""

from jax._src import distributed, xla_bridge
from jax._src.lib import _jax


def get_coordination_client() -> _jax.DistributedRuntimeClient:
    """Return the client of JAX's coordination service. `jax.distributed.initialize` must have been called."""
    assert distributed.global_state.client
    return distributed.global_state.client


def bind_cpu_collectives_to_loopback() -> None:
    """Make Gloo listen on 127.0.0.1 instead of the host's public address. Call before the CPU backend starts."""

    def create_cpu_client() -> object:
        collectives = _jax.make_gloo_tcp_collectives(get_coordination_client(), hostname="127.0.0.1")
        return xla_bridge.make_cpu_client(collectives)

    xla_bridge.register_backend_factory("cpu", create_cpu_client, priority=0, fail_quietly=False)  # type: ignore[arg-type]
