from pretrain.utils.integers import ceil_div, round_up_to_multiple, round_up_to_power_of_two


def test_ceil_div_rounds_up_without_float_error():
    assert [ceil_div(dividend, 4) for dividend in (0, 1, 4, 5)] == [0, 1, 1, 2]
    assert ceil_div(2**60 + 1, 2) == 2**59 + 1


def test_round_up_to_multiple_preserves_multiples():
    assert [round_up_to_multiple(value, 8) for value in (0, 1, 8, 9)] == [0, 8, 8, 16]


def test_round_up_to_power_of_two_respects_minimum():
    assert [round_up_to_power_of_two(value) for value in (1, 2, 3, 64, 65)] == [1, 2, 4, 64, 128]
    assert [round_up_to_power_of_two(value, minimum=32) for value in (1, 33)] == [32, 64]
