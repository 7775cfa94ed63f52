"""A Hub outage is a retryable error, and a missing repository is not."""

from unittest import mock

import httpx2
import pytest
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from pretrain.errors import StorageError, UserError
from pretrain.utils.hub import resolve_model_path


def create_http_error(status):
    return HfHubHTTPError("failed", response=httpx2.Response(status, request=httpx2.Request("GET", "/")))


@pytest.mark.parametrize(
    ("cause", "expected"),
    [
        (httpx2.ConnectTimeout("timed out"), StorageError),
        (create_http_error(429), StorageError),
        (create_http_error(503), StorageError),
        (create_http_error(404), UserError),
    ],
)
def test_resolve_model_path_failed_download_raises_by_cause(monkeypatch, cause, expected):
    error = LocalEntryNotFoundError("not in the cache")
    error.__cause__ = cause
    monkeypatch.setattr("huggingface_hub.snapshot_download", mock.Mock(side_effect=error))
    with pytest.raises(expected, match="owner/model is not a directory"):
        resolve_model_path("owner/model", ["config.json"])
