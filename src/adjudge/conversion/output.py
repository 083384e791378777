"""Where a conversion writes: a scratch folder beside the output, from which the finished result moves into place."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from adjudge.errors import CheckpointError, SettingError, quote
from adjudge.writing import destination, require_writable


def require_place(output: Path, overwrite: bool) -> None:
    folder = destination(output).parent
    if not folder.is_dir():
        raise SettingError(f"the folder {quote(str(folder), 200)} does not exist; create it first")
    require_writable(output)
    if output.exists() and not (output.is_file() or output.is_dir()):
        raise SettingError(f"{output} is not a regular file; choose another --output")
    if output.exists() and destination(output).suffix.lower() != output.suffix.lower():
        raise SettingError(
            f"{output} is a link to {destination(output)}, another kind of file; choose another --output"
        )
    if os.path.lexists(output) and not overwrite:
        raise SettingError(f"{output} exists; add --overwrite, or choose another --output")


@contextmanager
def scratch_beside(output: Path) -> Iterator[Path]:
    try:
        prefix, folder = f"{output.name[:100]}.partial-", destination(output).parent
        # On Windows a traceback may keep a file mapped, and the failure to delete it must not hide the cause.
        with tempfile.TemporaryDirectory(prefix=prefix, dir=folder, ignore_cleanup_errors=True) as name:
            yield Path(name)
    except OSError as error:
        raise CheckpointError(f"{output} cannot be written: {error.strerror or error}") from error
