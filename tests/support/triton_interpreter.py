"""Runs the Triton kernels on a CPU, in Triton's interpreter. It has no bf16 arithmetic, so it computes in fp32.

`conftest.py` sets TRITON_INTERPRET, which must precede the import of triton.
"""

import threading

import jax
import numpy as np
import torch

INTERPRETER_LOCK = threading.Lock()  # the interpreter has global state, and each device calls from its own thread


def get_interpreter_dtype(array):
    return np.float32 if array.dtype == jax.numpy.bfloat16 else array.dtype


def interpret_call(*, kernel, grid, out_type, **arguments):
    """Replace `jax_triton.triton_call` by a host callback, which works under jit, scan, remat and shard_map."""
    arguments = {key: value for key, value in arguments.items() if key in kernel.arg_names}  # without launch options
    refs = {key: value for key, value in arguments.items() if isinstance(value, jax.Ref)}
    arrays = {key: value for key, value in arguments.items() if isinstance(value, jax.Array | np.ndarray | tuple)}
    arrays |= {key: ref[...] for key, ref in refs.items()}
    constants = {key: value for key, value in arguments.items() if key not in arrays}
    output_types, output_tree = jax.tree.flatten(out_type)
    output_names = [key for key in kernel.arg_names if key not in arguments]

    def run_kernel(arrays):
        tensors = jax.tree.map(lambda array: torch.from_numpy(np.array(array, get_interpreter_dtype(array))), arrays)
        for key, output in zip(output_names, output_types, strict=True):
            tensors[key] = torch.from_numpy(np.full(output.shape, np.nan, np.float32))  # NaN exposes unwritten elements
        with INTERPRETER_LOCK, np.errstate(all="ignore"):
            kernel[grid](**tensors, **constants)
        return [
            tensors[key].numpy().astype(result.dtype)
            for key, result in zip([*output_names, *refs], result_types, strict=True)
        ]

    result_types = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in [*output_types, *refs.values()]]
    results = jax.pure_callback(run_kernel, result_types, arrays)
    for ref, value in zip(refs.values(), results[len(output_types) :], strict=True):
        ref[...] = value
    return output_tree.unflatten(results[: len(output_types)])
