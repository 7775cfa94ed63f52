"""Estimate the time of a training step on H100s from its optimized HLO, without a GPU.

    make .venv/cuda-compiler
    JAX_PLATFORMS=cpu PYTHONPATH=.venv/cuda-compiler python benchmarks/step_time.py [PRESET ...] [--devices N] [--json]

A matmul costs its FLOPs or its bytes, whichever takes longer, and so does a Triton kernel that declares FLOPs.
Everything else costs the bytes that it moves. Attention kernels and communication are not costed.
"""

import argparse
import collections
import json
import math
import re

from ahead_of_time import compile_for_h100

PRESETS = {"gpt2-124m": {}, "bert-base": {}, "encoder-base": {}, "decoder-base": {}, "llama-1b": {"batch_size": 32}}
# Fitted to profiles of gpt2-124m, decoder-base and llama-1b on an H100 80GB HBM3.
BYTES_PER_MS = 2.65e9
FLOPS_PER_MS = 750e9
FREE_OPS = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
COLLECTIVES = ("all-", "reduce-scatter", "collective-", "async-")
INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(?:, (.*))?$")
Instruction = collections.namedtuple("Instruction", "shape op operands attributes")


def parse_shapes(text: str) -> list[tuple[int, list[int]]]:
    """Return the bits per element and the dimensions of each array."""
    matches = re.findall(r"\b(?:pred|(?:bf|[fsu])(\d+)\w*)\[([\d,]*)\]", text)
    return [(int(bits or 8), [int(size) for size in sizes.split(",") if size]) for bits, sizes in matches]


def count_bytes(text: str) -> float:
    return sum(bits / 8 * math.prod(sizes) for bits, sizes in parse_shapes(text))


def parse_module(text: str) -> dict[str, dict[str, Instruction]]:
    computations = {}
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) .*\{$", line):
            instructions = computations["ENTRY" if header[1] else header[2]] = {}
        elif match := INSTRUCTION.match(line):
            instructions[match[1]] = Instruction(
                match[2], match[3], re.findall(r"%([\w.-]+)", match[4]), match[5] or ""
            )
    return computations


def count_fusion_bytes(fusion: dict[str, Instruction]) -> float:
    """Count a fusion's traffic. A parameter that is only sliced, gathered or updated in place counts in part."""

    def count_read_bytes(name: str) -> float:
        total = 0.0
        for user_name, user in fusion.items():
            if name not in user.operands:
                continue
            if user.op == "bitcast":
                total += count_read_bytes(user_name)
            elif user.op in ("slice", "dynamic-slice", "gather"):
                total += count_bytes(user.shape)
            elif not (user.op == "dynamic-update-slice" and user.operands[0] == name):
                total += count_bytes(fusion[name].shape)
        return min(total, count_bytes(fusion[name].shape))

    root = list(fusion.values())[-1]
    written = count_bytes(fusion[root.operands[1]].shape if root.op == "dynamic-update-slice" else root.shape)
    return written + sum(
        count_read_bytes(name) for name, instruction in fusion.items() if instruction.op == "parameter"
    )


def get_called_name(attributes: str, attribute: str) -> str:
    return re.search(rf"{attribute}=%([\w.-]+)", attributes)[1]


def count_flops(instruction: Instruction, instructions: dict[str, Instruction]) -> float:
    """Return the bf16-equivalent FLOPs of a cuBLAS call, or those that a Triton kernel declares."""
    if "__cublas" not in instruction.attributes:
        declared = re.search(r"flops\W+(?:22\W+)?(\d+)", instruction.attributes.rpartition("cost_estimate_json")[2])
        return int(declared[1]) if declared and "cost_estimate_json" in instruction.attributes else 0
    bits, lhs = parse_shapes(instructions[instruction.operands[0]].shape)[0]
    axes = re.findall(r"\d+", re.search(r'lhs_contracting_dimensions":\[(.*?)\]', instruction.attributes)[1])
    output_size = math.prod(parse_shapes(instruction.shape)[0][1])
    return 2 * output_size * math.prod(lhs[int(axis)] for axis in axes) * bits / 16


def get_triton_name(attributes: str) -> str | None:
    match = re.search(r'op_name="[^"]*?(\w+)\)*/triton_kernel_call', attributes)
    return match[1] if match and "triton_kernel_call_ffi" in attributes else None


def estimate_ms(computations: dict, name: str = "ENTRY", repeat_count: int = 1) -> collections.Counter:
    """Return milliseconds by label: `matmul`, a Triton kernel's name, or an operation with its largest shape."""
    totals = collections.Counter()
    instructions = computations[name]
    for instruction_name, instruction in instructions.items():
        shape, op, operands, attributes = instruction
        triton_name = get_triton_name(attributes)
        if op in FREE_OPS or op.startswith(COLLECTIVES) or (triton_name or "").startswith("attention"):
            continue
        if op == "while":
            trip_count = re.search(r'known_trip_count":\{"n":"(\d+)', attributes)
            body_repeats = repeat_count * int(trip_count[1] if trip_count else 1)
            totals += estimate_ms(computations, get_called_name(attributes, "body"), body_repeats)
            continue
        if op == "fusion" and "dynamic_slice_fusion" in attributes:  # wraps a library call
            called = computations[get_called_name(attributes, "calls")]
            calls = {
                key: call if call.op == "custom-call" else call._replace(op="bitcast") for key, call in called.items()
            }
            totals += estimate_ms({"ENTRY": calls}, "ENTRY", repeat_count)
            continue
        shapes = " ".join([shape, *(instructions[operand].shape for operand in operands)])
        is_fusion = op == "fusion"
        byte_count = (
            count_fusion_bytes(computations[get_called_name(attributes, "calls")]) if is_fusion else count_bytes(shapes)
        )
        flops = count_flops(instruction, instructions)
        largest = max((sizes for _, sizes in parse_shapes(shapes)), key=math.prod, default=[])
        label = "matmul" if flops else triton_name or f"{re.sub(r'[_.0-9]+$', '', instruction_name)} {largest}"
        totals[label] += repeat_count * max(flops / FLOPS_PER_MS, byte_count / BYTES_PER_MS)
    return totals


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("presets", nargs="*", default=list(PRESETS))
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--portable", nargs="+", default=[], metavar="OPERATION", help="to leave unfused, such as mlp")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    for preset in options.presets:
        hlo = compile_for_h100(preset, options.devices, PRESETS.get(preset, {}), options.portable)[2].as_text()
        totals = estimate_ms(parse_module(hlo))
        matmul_ms = totals.pop("matmul")
        kernels = sorted(set(map(get_triton_name, hlo.splitlines())) - {None})
        if options.json:
            copies = parse_shapes(" ".join(re.findall(r"= (bf16\S+) (?:concatenate|slice)\(.*pack_qkv", hlo)))
            details = {
                "kernels": kernels,
                "largest_qkv_copy": max((math.prod(sizes) for _, sizes in copies), default=0),
            }
            print(json.dumps({"preset": preset, "matmul_ms": matmul_ms, "other_ms": totals} | details))
            continue
        print(f"{preset}: matmul {matmul_ms:.0f} ms, other {totals.total():.0f} ms, of which")
        for label, milliseconds in totals.most_common(16):
            print(f"{milliseconds:7.1f}  {label}", flush=True)


if __name__ == "__main__":
    main()
