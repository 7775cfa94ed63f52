"""Runs the `pretrain` command in `sys.argv` behind a FaultProxy, restarting it until it completes with no fault.

All attempts share this process, so that they import and compile once. It prints a JSON line for each attempt.
"""

import faulthandler
import importlib
import json
import os
import sys
import urllib.request

import aiohttp
import fsspec
import gcsfs
from gcsfs.retry import retry_request
from orbax.checkpoint._src.path import gcs_utils

from pretrain.cli.main import main

ATTEMPT_TIMEOUT_SECONDS = 400  # per attempt, because the total duration depends on the machine's load


def shorten_client_retries():
    """Make both storage clients give up at once, as they would after a long outage."""
    gcsfs.core.GCSFileSystem._request = retry_request(gcsfs.core.GCSFileSystem._request.__wrapped__, retries=1)
    fsspec.config.conf["gs"] = {"requests_timeout": aiohttp.ClientTimeout(sock_read=0.5)}
    os.environ["TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS"] = "1"
    get_kvstore = gcs_utils.get_kvstore_for_gcs
    retries = {"gcs_request_retries": {"max_retries": 1, "initial_delay": "1ms"}}
    gcs_utils.get_kvstore_for_gcs = lambda path: get_kvstore(path) | retries


def reuse_first_trainer():
    """Build the trainer once. Tracing the model again would take most of the time of each attempt."""
    module = importlib.import_module("pretrain.api.train")
    build_trainer, trainers = module.build_trainer, []

    def get_trainer(*arguments, **options):
        if not trainers:
            trainers.append(build_trainer(*arguments, **options))
        return trainers[0]

    module.build_trainer = get_trainer


def run_attempt():
    """Return the command's exit status, and the outages that it met."""
    faulthandler.dump_traceback_later(ATTEMPT_TIMEOUT_SECONDS, exit=True)
    try:
        main()
    except SystemExit as exit_request:
        with urllib.request.urlopen(f"{os.environ['STORAGE_EMULATOR_HOST']}/restart") as response:
            return exit_request.code, json.load(response)


if __name__ == "__main__":
    shorten_client_retries()
    if sys.argv[1] == "train":
        reuse_first_trainer()
    for _ in range(300):
        status, outages = run_attempt()
        print(json.dumps({"status": status, "outages": outages}), flush=True)
        if status not in (0, 1) or not (status or outages):
            break
