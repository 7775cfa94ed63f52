"""The `report` function."""

from pathlib import Path

from pretrain.errors import UserError
from pretrain.runs.directory import Run
from pretrain.runs.report.page import REPORT_PREFIX, render_report
from pretrain.utils.files import DataPaths, PathLike, to_path, to_path_strings, write_atomically


def report(runs: DataPaths, out: PathLike = "report.html") -> Path:
    """Write a self-contained HTML page that compares the metrics and configs of runs.

    Args:
        runs: One or more run directories.
        out: The file to write. An existing file is overwritten only if it is a report.

    Returns:
        The absolute path of the page.

    Raises:
        UserError: An entry of `runs` is not a run directory, or `out` exists and is not a report.
    """
    path = to_path(out).absolute()
    page = render_report([Run(name) for name in to_path_strings(runs)])
    if path.exists() and not (path.is_file() and path.read_bytes().startswith(REPORT_PREFIX)):
        raise UserError(f"{path} exists and is not a report. Move it, or choose another --out.")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, page)
    return path
