"""Exit statuses and message lengths."""

import errno
from unittest import mock

import pytest

from pretrain.cli import main as main_module
from pretrain.errors import UserError


@pytest.mark.parametrize(("error_number", "expected_status"), [(errno.EIO, 1), (errno.ENOSPC, 1), (errno.ENOENT, 2)])
def test_user_error_caused_by_storage_failure_exits_with_retryable_status(monkeypatch, error_number, expected_status):
    def raise_user_error(*_, **__):
        raise UserError("Cannot read data.txt") from OSError(error_number, "reason")

    monkeypatch.setattr(main_module, "app", raise_user_error)
    for name in ("gc", "atexit", "sys", "exit_on_parent_death"):
        monkeypatch.setattr(main_module, name, mock.MagicMock())
    monkeypatch.setattr(main_module, "restore_attachments", list)
    with pytest.raises(SystemExit) as raised:
        main_module.main()
    assert raised.value.code == expected_status


def test_message_with_long_value_keeps_cause_and_fix():
    message = str(UserError(f"seed={'x' * 200_000} is invalid. Use an integer."))
    assert len(message) <= 1000
    assert message.startswith("seed=x")
    assert message.endswith("Use an integer.")
