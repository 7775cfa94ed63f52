import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain.config.training import OptimizerConfig
from pretrain.training.lr_schedule import LearningRateSchedule


def create_schedule(total_steps, **keys):
    return LearningRateSchedule(OptimizerConfig(learning_rate=1, **keys)).extend_to(total_steps, 0)


def list_rates(schedule, step_count):
    return [schedule.get_learning_rate(step) for step in range(1, step_count + 1)]


def test_schedules_match_expected_shapes():
    assert list_rates(create_schedule(10, warmup=2, decay=0.4), 10) == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    linear, cosine = optax.linear_schedule(1, 0.1, 90), optax.cosine_decay_schedule(1, 90, alpha=0.1)
    for name, expected in {"linear": linear, "cosine": cosine}.items():
        actual = list_rates(create_schedule(100, warmup=0.1, schedule=name, final_rate=0.1), 100)
        np.testing.assert_allclose(actual[10:], expected(np.arange(90)), atol=1e-6)


@given(st.sampled_from(["stable_decay", "cosine", "linear"]), st.integers(1, 200), st.integers(1, 200), st.data())
def test_extended_schedule_keeps_past_rates_and_warms_up_from_last_rate(name, steps, extra_steps, data):
    completed_steps = data.draw(st.integers(1, steps))
    original = create_schedule(steps, schedule=name, warmup=4)
    extended = original.extend_to(steps + extra_steps, completed_steps)
    past_rates = list_rates(original, completed_steps)
    assert list_rates(extended, completed_steps) == past_rates
    assert extended.get_learning_rate(completed_steps + 1) == pytest.approx(0.75 * past_rates[-1] + 0.25)
    assert all(0 < rate <= 1 + 1e-12 for rate in list_rates(extended, steps + extra_steps))


def test_extension_shorter_than_warmup_reaches_peak_and_decays():
    original = create_schedule(100, schedule="linear", warmup=20)
    stored = original.extend_to(110, 100, fit_warmup=True).to_list()
    rates = list_rates(LearningRateSchedule(original.config, stored), 110)
    assert rates[:100] == list_rates(original, 100)
    assert rates[101:] == pytest.approx([1, *(count / 8 for count in range(8, 0, -1))])
    assert original.extend_to(110, 100).to_list()[-1] == [100, 110, rates[99]]
