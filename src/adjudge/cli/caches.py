"""`adjudge list` and `adjudge remove`"""

import logging
from typing import Annotated, Any

import typer

from adjudge.checkpoint.sources.inventory import HUGGING_FACE, CachedItem, files_under, inventory, size_of
from adjudge.checkpoint.sources.layout import gguf_name, is_gguf_name
from adjudge.checkpoint.sources.removal import plan_removal
from adjudge.cli.options import Json
from adjudge.cli.output import print_json, print_lines, visible

_SHORT_COMMIT = 8
_PURPOSES = {
    "int8": "weights rounded for --precision int8",
    "merged": "an adapter merged into its base",
    "coreml": "compiled for Core ML",
    "digests": "checksums of large files",
}

_log = logging.getLogger("adjudge")


def list_cached(json: Json = False) -> None:
    """List the downloaded models and adjudge's caches, with their sizes."""
    reports = [_report(item) for item in inventory()]
    if json:
        print_json(reports)
    elif not reports:
        _log.warning("nothing is downloaded or cached")
    else:
        # A table would fold a long name, which could then not be copied.
        rows = [("Name", "Size", "Holds"), *((each["name"], _size(each["bytes"]), _holds(each)) for each in reports)]
        rows.append(("Total", _size(sum(each["bytes"] for each in reports)), ""))
        width = max(len(visible(name)) for name, _, _ in rows)
        print_lines(*(f"{visible(name):{width}}  {size:>8}  {holds}".rstrip() for name, size, holds in rows))


def remove(
    names: Annotated[
        list[str],
        typer.Argument(metavar="NAME", help="From `adjudge list`; or id@REVISION, id:QUANT, int8, merged or coreml."),
    ],
) -> None:
    """Delete downloaded models or caches. Other programs that use Hugging Face's cache lose them too."""
    items = inventory()
    planned = [plan_removal(name, items) for name in dict.fromkeys(names)]  # a wrong name stops all of them
    for removal in planned:
        print_lines(f"removed {removal.name} ({_size(removal.run())})")
    for item in inventory():
        made_from = item.name.partition(":")[2]
        if not item.is_download and any(f"{made_from}/".startswith(f"{name}/") for name in names):
            _log.warning("%s (%s) is kept; remove it by that name", visible(item.name), _size(size_of(item.paths)))


def _report(item: CachedItem) -> dict[str, Any]:
    names = {file.name for file in files_under(item.copies)}
    return {
        "name": _utf8(item.name),
        "kind": _utf8(item.kind),
        "bytes": size_of(item.paths),
        "revisions": [_utf8(copy.name) for copy in item.copies if item.kind == HUGGING_FACE],
        "ggufs": sorted({_utf8(gguf_name(name)) for name in names if is_gguf_name(name)}),
        "paths": [_utf8(str(path)) for path in item.paths],
    }


def _utf8(name: str) -> str:
    """A file's name may hold bytes that JSON cannot."""
    return name.encode(errors="backslashreplace").decode()


def _holds(report: dict[str, Any]) -> str:
    parts = [f"@{revision[:_SHORT_COMMIT]}" for revision in report["revisions"]]
    parts += [f":{name}" for name in report["ggufs"]]
    return " ".join(parts) or _PURPOSES.get(report["kind"], "")


def _size(count: float) -> str:
    for unit in "B", "kB", "MB", "GB":
        if count < 999.95:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"
