"""The structure of a model, separate from its parameter values."""

from collections.abc import Callable, Collection

import jax
from flax import nnx
from jax.sharding import Mesh

from pretrain.models.params import Params, ParamSpec, get_named_params


class AbstractModel[M: nnx.Module]:
    """The graph and parameter metadata of a model. Constructing it allocates no parameters.

    Attributes:
        module: The model, with a `jax.ShapeDtypeStruct` as the value of each parameter.
        param_specs: The metadata of each parameter, by path.
        param_count: The total number of scalar parameters.
    """

    def __init__(self, build_model: Callable[[nnx.Rngs], M]) -> None:
        self._build_model = build_model
        self.module: M = nnx.eval_shape(lambda: build_model(nnx.Rngs(0)))
        self._graphdef, state = nnx.split(self.module)
        self._params = {".".join(map(str, path)): param for path, param in nnx.to_flat_state(state)}
        self.param_specs: dict[str, ParamSpec] = {name: param.spec for name, param in self._params.items()}
        self.param_count = sum(spec.size for spec in self.param_specs.values())

    def bind(self, params: Params) -> M:
        """Return the model with `params`. A layer whose parameters are missing from `params` cannot be called."""
        return nnx.merge(self._graphdef, [param.replace(params.get(name)) for name, param in self._params.items()])

    def get_abstract_params(self, mesh: Mesh) -> dict[str, jax.ShapeDtypeStruct]:
        """Return the shape, dtype and sharding on `mesh` of each parameter."""
        return {
            name: jax.ShapeDtypeStruct(spec.shape, "float32", sharding=spec.get_sharding(mesh))
            for name, spec in self.param_specs.items()
        }

    def init_params(self, seed: int, mesh: Mesh) -> Params:
        """Initialize all parameters. The values do not depend on `mesh`, and each device holds only its shards."""
        with jax.set_mesh(mesh):
            params = self._build_params(self.param_specs, seed)
        return {name: jax.device_put(params[name], spec.get_sharding(mesh)) for name, spec in self.param_specs.items()}

    def init_param_subset(self, names: Collection[str], seed: int, mesh: Mesh) -> Params:
        """Initialize only the parameters in `names`. XLA eliminates the computation of the others."""
        shardings = {name: self.param_specs[name].get_sharding(mesh) for name in names}
        with jax.set_mesh(mesh):
            return jax.jit(lambda key: self._build_params(names, key), out_shardings=shardings)(jax.random.key(seed))

    def _build_params(self, names: Collection[str], seed: int | jax.Array) -> Params:
        params = get_named_params(self._build_model(nnx.Rngs(seed)))
        return {name: params[name].get_value() for name in names}
