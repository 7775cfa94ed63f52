"""Distinguishes a checkpoint whose content is invalid from one that the storage failed to deliver."""

import re
from pathlib import Path

from pretrain.errors import StorageError, list_error_chain

# TensorStore raises ValueError for every failure, with a status name and any system or HTTP error in the message.
TENSORSTORE_IO_ERROR = re.compile(
    r"\b(UNAVAILABLE|PERMISSION_DENIED|UNAUTHENTICATED|DEADLINE_EXCEEDED|ABORTED|CANCELLED|RESOURCE_EXHAUSTED|UNKNOWN):"
    r"|os_error_code='(?!2'|ENOENT')|OS error (?!2\b)|http_response_code='(?!404|416|20)|CURL error"
)
CONTENT_ERROR_MODULES = ("builtins", "json", "orbax", "jax")


def raise_if_storage_failed(directory: Path, error: Exception) -> None:
    """Raise StorageError unless `error`, from loading the checkpoint in `directory`, is due to its content."""
    for cause in list_error_chain(error):
        is_system_error = isinstance(cause, OSError | MemoryError) and not isinstance(
            cause, FileNotFoundError | NotADirectoryError | IsADirectoryError
        )
        is_client_error = not type(cause).__module__.startswith(CONTENT_ERROR_MODULES)
        if is_system_error or is_client_error or TENSORSTORE_IO_ERROR.search(str(cause)):
            raise StorageError.from_cause(directory, cause) from error
    # Orbax reports some files that it cannot access as missing.
    try:
        for path in directory.rglob("*"):
            if path.is_file():
                with path.open("rb") as file:
                    file.read(1)
    except OSError as read_error:
        raise StorageError.from_cause(directory, read_error) from read_error
