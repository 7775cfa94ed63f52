"""Integer rounding."""

MIN_PADDED_LENGTH = 32
"""The shortest length to which a sequence is padded when its length is rounded up to a power of two."""


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide and round up."""
    return -(-dividend // divisor)


def round_up_to_multiple(value: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `value`."""
    return ceil_div(value, multiple) * multiple


def round_up_to_power_of_two(value: int, minimum: int = 1) -> int:
    """Round a positive `value` up to a power of two, or to `minimum` if that is larger.

    Padding to these sizes bounds the number of shapes that XLA has to compile.
    """
    return max(minimum, 1 << (value - 1).bit_length())
