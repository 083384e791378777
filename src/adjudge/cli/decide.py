"""`adjudge decide`"""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from queue import Queue
from typing import Annotated, Any

from adjudge.cli.documents import Document, read_documents
from adjudge.cli.options import ModelFlags, agreed, one_model, option, switch, with_model_flags
from adjudge.cli.output import print_json
from adjudge.cli.serve import serve
from adjudge.errors import AdjudgeError, RequestError, SettingError
from adjudge.tasks.decide.decider import Decider, Decision
from adjudge.tasks.streaming import Streamer, detached

_READ_AHEAD = 256  # documents: enough short ones to fill a GPU's batches
_MOST_WARNINGS = 1000  # that are remembered, so that one is not repeated for each line

_Read = tuple[float, AdjudgeError | None]  # when a document was read, and why it was refused


@with_model_flags
def decide(
    flags: ModelFlags,
    file: Annotated[Path | None, option("FILE", "One JSON or JSON Lines file. [default: stdin]", "--input")] = None,
    bf16: Annotated[bool, switch("--bf16", "laya.cpp's name for --precision bf16.")] = False,
    fp16: Annotated[bool, switch("--fp16", "laya.cpp's name for --precision fp16.")] = False,
    compensated: Annotated[bool, switch("--tensor-core-fp32", "laya.cpp's name for --precision compensated.")] = False,
    flash: Annotated[bool, switch("--flash-fp32", "laya.cpp's tiled attention, which is always on.")] = False,
    vulkan: Annotated[bool, switch("--vulkan", "laya.cpp's name for --device vulkan.")] = False,
    coreml: Annotated[bool, switch("--coreml", "laya.cpp's name for --device coreml.")] = False,
    server: Annotated[bool, switch("--server", "laya.cpp's name for `adjudge serve`.")] = False,
    host: Annotated[str | None, option("ADDRESS", "With --server.")] = None,
    port: Annotated[int | None, option("N", "With --server.")] = None,
) -> None:
    """Answer JSON requests: one, or an array of them, on each line."""
    flags = replace(
        flags,
        precision=agreed("precision", flags.precision, bf16=bf16, fp16=fp16, compensated=compensated),
        device=agreed("device", flags.device, vulkan=vulkan, coreml=coreml),
    )
    address: dict[str, Any] = {name: value for name, value in [("host", host), ("port", port)] if value is not None}
    if server and file is None:
        source = one_model(flags.source, flags.model)
        serve(
            flags, None if source is None else [source], variant=[flags.variant] if flags.variant else None, **address
        )
    elif server or address:
        raise SettingError("--host and --port go with --server, and --input does not")
    else:
        _answer(flags, read_documents(file))


def _answer(flags: ModelFlags, documents: Iterator[Document]) -> None:
    total = failed = 0
    warned: set[str] = set()
    with closing(flags.open()) as decider:
        reader, last_reply = _Reader(documents), 0.0
        entries = (_prepare(decider, document, read_at, warned) for read_at, document in reader)
        for (read_at, refusal), decisions in Streamer[_Read, Decision](decider).stream(entries, reader.would_block):
            total += 1
            try:
                if refusal:
                    raise refusal
                results = [decider.finish(decision) for decision in decisions]
            except AdjudgeError as error:
                failed += 1
                print_json({"error": str(error)})
                continue
            # Time spent behind earlier lines is theirs, so the figures of a run add up to its length.
            began, last_reply = max(read_at, last_reply), time.perf_counter()
            where = {"backend": decider.executor.backend, "device": decider.executor.device}
            print_json({"results": results, "elapsed_ms": round(1000 * (last_reply - began), 3), **where})
    if failed:
        raise RequestError(f'{failed:,} of {total:,} inputs failed; each has an "error" line in the output')


class _Reader:
    """Reads in another thread, so that lines which are already there share batches and a lone line waits for none."""

    def __init__(self, documents: Iterator[Document]) -> None:
        self._queue: Queue[tuple[float, Document] | Exception | None] = Queue(_READ_AHEAD)
        threading.Thread(target=self._read, args=(documents,), name="adjudge-reader", daemon=True).start()

    def __iter__(self) -> Iterator[tuple[float, Document]]:
        """Yield each document with the time at which it was read."""
        for item in iter(self._queue.get, None):
            if isinstance(item, Exception):
                raise item
            yield item

    def would_block(self) -> bool:
        return self._queue.empty()

    def _read(self, documents: Iterator[Document]) -> None:
        try:
            for document in documents:
                self._queue.put((time.perf_counter(), document))
            self._queue.put(None)
        except Exception as error:
            self._queue.put(error)


def _prepare(decider: Decider, document: Document, read_at: float, warned: set[str]) -> tuple[_Read, list[Decision]]:
    """Prepare all of a document's requests, or none if one is refused. Warnings are logged once."""
    decisions = []
    try:
        for place, request in document.requests(decider.questions):
            for warning in request.warnings:
                if warning not in warned:
                    logging.getLogger("adjudge").warning("%s: %s", place, warning)
                if len(warned) < _MOST_WARNINGS:
                    warned.add(warning)
            try:
                decisions.append(decider.prepare(request))
            except AdjudgeError as error:
                raise RequestError(f"{place}: {error}") from None
    except AdjudgeError as error:
        return (read_at, detached(error)), []
    return (read_at, None), decisions
