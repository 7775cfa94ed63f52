"""Exceptions that the CLI reports as a one-line message without a traceback, and helpers for their messages."""

import difflib
import errno
import importlib.util
from collections.abc import Iterable
from typing import Self

MAX_MESSAGE_LENGTH = 1000
STORAGE_FAILURE_ERRNOS = {
    *(errno.EIO, errno.ESTALE, errno.ENOSPC, errno.EDQUOT, errno.ENOLCK, errno.ENODEV, errno.EMFILE, errno.ENFILE),
    *(errno.ETIMEDOUT, errno.ENOTCONN, errno.ECONNABORTED, errno.ECONNRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH),
}


class PretrainError(Exception):
    """An expected runtime failure, such as a full disk or a diverged loss. The CLI exits with status 1."""

    exit_status = 1

    def __str__(self) -> str:
        """Return the message. A long one keeps its start, which names the cause, and its end, which names the fix."""
        message, kept_length = super().__str__(), MAX_MESSAGE_LENGTH // 2 - 25
        if len(message) <= MAX_MESSAGE_LENGTH:
            return message
        omitted_count = len(message) - 2 * kept_length
        return f"{message[:kept_length]} [{omitted_count:,} characters omitted] {message[-kept_length:]}"


class UserError(PretrainError):
    """An invalid command, config or input. The message names the cause and the fix. The CLI exits with status 2."""

    exit_status = 2


class StorageError(PretrainError):
    """A disk or a bucket failed a request. The CLI exits with status 1, after which launchers restart the job.

    It is not an OSError, so that code that handles missing or invalid files does not catch it.
    """

    @classmethod
    def from_cause(cls, path: object, cause: BaseException) -> Self:
        """Return the error for a request on `path` that raised `cause`."""
        return cls(f"Cannot access {path} ({summarize_error(cause)}). Check the storage and your permissions.")


class Interrupted(PretrainError):
    """A graceful shutdown after SIGTERM. The CLI exits with status 143 (128 + SIGTERM)."""

    exit_status = 143


def list_error_chain(error: BaseException) -> list[BaseException]:
    """Return `error` and the exceptions that led to it, outermost first."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain


def is_storage_failure(error: BaseException) -> bool:
    """Return whether `error` was caused by failing storage, as opposed to an invalid path or invalid content."""
    return any(
        isinstance(cause, StorageError) or (isinstance(cause, OSError) and cause.errno in STORAGE_FAILURE_ERRNOS)
        for cause in list_error_chain(error)
    )


def get_exit_status(error: PretrainError) -> int:
    """Return the exit status for `error`. A storage failure is retryable even if a reader reported it as bad input."""
    return StorageError.exit_status if isinstance(error, UserError) and is_storage_failure(error) else error.exit_status


def summarize_error(error: BaseException) -> str:
    """Return the first line of the root cause of `error`, truncated to 400 characters."""
    while error.__cause__:
        error = error.__cause__
    return (str(error).strip() or repr(error)).splitlines()[0][:400]


def require_extra(module: str, extra: str, purpose: str) -> None:
    """Raise UserError if `module`, which the optional dependency group `extra` provides, is not installed."""
    if not importlib.util.find_spec(module):
        raise UserError(f"{purpose} needs the {module} package. Install pretrain with its '{extra}' extra.")


def suggest_closest(name: str, choices: Iterable[str]) -> str:
    """Return a "Did you mean ...?" sentence with the choice that is most similar to `name`."""

    def compute_similarity(choice: str) -> float:
        # Also compare with the last component, so that `learning_rate` matches `optimizer.learning_rate`.
        variants = (choice, choice.rpartition(".")[2])
        return max(difflib.SequenceMatcher(None, name[:100].lower(), variant).ratio() for variant in variants)

    return f"Did you mean '{max(choices, key=compute_similarity)}'?"
