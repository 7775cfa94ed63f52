import json

import pytest

from pretrain.data.tokenization.template import SpecialTokenTemplate

TEMPLATE = SpecialTokenTemplate(prefix=(1,), separator=(2, 3), suffix=(4,), has_token_types=True)


def test_template_serialization_uses_stored_keys():
    stored_json = '{"before": [1], "between": [2, 3], "after": [4], "has_types": true}'
    assert json.dumps(TEMPLATE.to_dict()) == stored_json
    assert SpecialTokenTemplate.from_dict(json.loads(stored_json)) == TEMPLATE


@pytest.mark.parametrize(
    ("lengths", "expected_lengths"), [((9, 1), (4, 1)), ((1, 9), (1, 4)), ((9, 8), (3, 2)), ((8, 8), (2, 3))]
)
def test_build_sequence_with_long_pair_truncates_longest_first(lengths, expected_lengths):
    sequence = TEMPLATE.build_sequence(9, [7] * lengths[0], [8] * lengths[1])
    assert sequence.ids == [1, *[7] * expected_lengths[0], 2, 3, *[8] * expected_lengths[1], 4]
    assert sequence.second_segment_start == 3 + expected_lengths[0]
    assert sequence.truncated_token_count == sum(lengths) - 5
