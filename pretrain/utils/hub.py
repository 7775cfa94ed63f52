"""Resolution of a model or tokenizer name to a local path, with a fallback to the Hugging Face Hub."""

import re
from collections.abc import Sequence
from pathlib import Path

from pretrain.errors import StorageError, UserError, list_error_chain, summarize_error
from pretrain.utils.files import PathLike, to_local_path, to_path


def resolve_model_path(name: PathLike, file_patterns: Sequence[str]) -> Path:
    """Return `name` if that path exists, and otherwise download the Hub repository `name` and return its directory.

    Args:
        name: A path, or a Hub name of the form `owner/model`.
        file_patterns: Glob patterns of the files to download.

    Raises:
        UserError: If `name` is neither an existing path nor a Hub repository that can be downloaded.
        StorageError: If the Hub is unreachable or fails, so that a later attempt may succeed.
    """
    if (path := to_path(name)).exists():
        return path
    # A mistyped local path must not be sent to the Hub.
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(name)) or path.suffix in (".json", ".model") or path.parent.exists():
        raise UserError(f"{name} is not a file or a directory. Check the path; a Hub name has the form owner/model.")
    import httpx2
    import huggingface_hub

    try:
        return to_local_path(huggingface_hub.snapshot_download(str(name), allow_patterns=list(file_patterns)))
    except (OSError, ValueError, httpx2.TransportError) as error:
        for cause in list_error_chain(error):
            status = cause.response.status_code if isinstance(cause, huggingface_hub.errors.HfHubHTTPError) else 0
            if isinstance(cause, httpx2.TransportError) or status == 429 or status >= 500:
                message = (
                    f"{name} is not a directory, and the Hub is unavailable ({summarize_error(error)}). Try again."
                )
                raise StorageError(message) from error
        raise UserError(f"{name} is not a directory, and the Hub download failed ({summarize_error(error)})") from error
