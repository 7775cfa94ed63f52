"""Maps the tensors of an external format to pretrain's parameters, and converts them in both directions."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from pretrain.conversion.source import ModelSource, get_layer_index, read_by_layer
from pretrain.models.abstract_model import AbstractModel

ModuleMap = Mapping[str, str | tuple[str, ...]]
"""External module name -> pretrain module path, with `{}` for the layer index.

A tuple of paths is one fused external module. If only the external name contains `{}`, the path is relative to that
block of the backbone. Entries for modules that a model does not have are skipped.
"""
Slices = tuple[slice, ...]

# Parameter suffix -> external tensor suffix. The empty suffix is for entries that name a parameter, not a module.
_SUFFIXES = {".weight": ".weight", ".scale": ".weight", ".bias": ".bias", "": ""}


@dataclass(frozen=True)
class TensorMapping:
    """The layout of one external tensor: its parameters concatenated, padded, transposed and then reshaped."""

    name: str
    param_names: tuple[str, ...]  # concatenated along their last axis
    param_shapes: tuple[tuple[int, ...], ...]
    is_transposed: bool
    row_offset: int = 0  # the number of unused rows at the start of the external tensor
    unflattened_shape: tuple[int, ...] = ()  # the external shape, if it has more axes than the parameter

    @property
    def shape(self) -> tuple[int, ...]:
        return self.unflattened_shape or self._flat_shape

    @property
    def _flat_shape(self) -> tuple[int, ...]:
        shape = [*self.param_shapes[0][:-1], sum(param_shape[-1] for param_shape in self.param_shapes)]
        shape[0] += self.row_offset
        return tuple(shape[::-1] if self.is_transposed else shape)

    def build_tensor(self, params: Mapping[str, np.ndarray]) -> np.ndarray:
        """Build the external tensor from `params`."""
        arrays = [params[name] for name in self.param_names]
        tensor = np.concatenate(arrays, axis=-1) if len(arrays) > 1 else arrays[0]
        if self.row_offset:
            tensor = np.pad(tensor, ((self.row_offset, 0), (0, 0)))
        return (tensor.T if self.is_transposed else tensor).reshape(self.shape)

    def read_param(self, param_name: str, index: Slices, read_slice: Callable[[Slices], np.ndarray]) -> np.ndarray:
        """Return the slice `index` of a parameter in float32, reading only the corresponding external slice.

        Args:
            param_name: One of `param_names`.
            index: One slice for each axis of the parameter.
            read_slice: Reads a slice of the external tensor, or the whole tensor for `()`.
        """
        position = self.param_names.index(param_name)
        offsets = [0] * len(index)
        offsets[0] += self.row_offset
        offsets[-1] += sum(shape[-1] for shape in self.param_shapes[:position])
        axes = (range(size)[axis_slice] for axis_slice, size in zip(index, self.param_shapes[position], strict=True))
        slices = tuple(slice(shift + axis.start, shift + axis.stop) for axis, shift in zip(axes, offsets, strict=True))
        if self.is_transposed:
            slices = slices[::-1]
        array = read_slice(()).reshape(self._flat_shape)[slices] if self.unflattened_shape else read_slice(slices)
        return (array.T if self.is_transposed else array).astype(np.float32, copy=False)


def expand_module_map(modules: ModuleMap, model: AbstractModel, transpose_blocks: bool = True) -> list[TensorMapping]:
    """Return a mapping for each tensor that `model` has: first those outside the blocks, then layer by layer.

    Matrices other than embeddings are transposed to [outputs, inputs]; those inside blocks only if `transpose_blocks`.
    """
    specs = model.param_specs
    layer_count = 1 + max(get_layer_index(name) or 0 for name in specs)
    mappings = []
    for layer in [None, *range(layer_count)]:
        for pattern, paths in modules.items():
            if ("{}" in pattern) == (layer is None):
                continue
            prefix = "" if layer is None or "{}" in paths else f"backbone.blocks.{layer}."
            module_paths = [prefix + path.format(layer) for path in ((paths,) if isinstance(paths, str) else paths)]
            for suffix, tensor_suffix in _SUFFIXES.items():
                names = tuple(path + suffix for path in module_paths)
                if names[0] in specs:
                    axes = specs[names[0]].axes
                    transpose = len(axes) == 2 and axes[0] != "vocab" and (transpose_blocks or layer is None)
                    shapes = tuple(specs[name].shape for name in names)
                    mappings.append(TensorMapping(pattern.format(layer) + tensor_suffix, names, shapes, transpose))
    return mappings


def convert_tensors(source: ModelSource, mappings: list[TensorMapping]) -> Iterator[tuple[TensorMapping, np.ndarray]]:
    """Yield each mapping with its external tensor, reading one layer of `source` at a time."""
    param_groups = read_by_layer(source, (mapping.param_names for mapping in mappings))
    for mapping, params in zip(mappings, param_groups, strict=True):
        yield mapping, mapping.build_tensor(params)
