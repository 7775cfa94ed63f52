"""The Google Cloud Storage client. Importing this module installs it for `UPath` and Orbax."""

import logging
import os
from typing import Any
from urllib.parse import unquote

import fsspec
import gcsfs

from pretrain.errors import StorageError


class StrictGcsFileSystem(gcsfs.GCSFileSystem):
    """Raises StorageError for a failed request, which gcsfs reports as a missing object in several methods."""

    async def _call(self, method: str, path: str, *arguments: Any, **options: Any) -> Any:
        try:
            return await super()._call(method, path, *arguments, **options)
        except (FileNotFoundError, FileExistsError):  # HTTP 404 and 412
            raise
        except Exception as error:
            # Roles for objects cannot read a bucket's metadata. After this 403, gcsfs lists the bucket instead.
            if path.startswith("b/") and path.count("/") == 1 and str(error).startswith("Forbidden"):
                raise
            object_name = "/".join(filter(None, [*arguments, options.get("prefix")]))
            name = f"gs://{object_name}" if arguments else unquote(path.partition("?")[0])
            raise StorageError.from_cause(name, error) from error

    async def _isfile(self, path: str) -> bool:
        try:
            return (await self._info(path))["type"] == "file"
        except FileNotFoundError:
            return False


for protocol in ("gs", "gcs"):
    fsspec.register_implementation(protocol, StrictGcsFileSystem, clobber=True)
# Other hosts write to the bucket, so cached listings become stale.
fsspec.config.conf.setdefault("gs", {})["use_listings_cache"] = False
# By default TensorStore, which reads and writes checkpoints, waits indefinitely on a stalled connection.
os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", "60")
os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_LIMIT_BYTES", "1")
for logger_name in ("gcsfs", "fsspec.prefetcher"):  # they log a traceback for each error that they also raise
    logging.getLogger(logger_name).setLevel(logging.CRITICAL)
