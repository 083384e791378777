"""`batch --ray`: a task on this node reads the table in chunks, and a pool of replicas on Ray Data answers them.

The command itself still keeps the journal and writes the output, so no other node needs its files.
"""

import pickle
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from math import ceil
from typing import Any

import pyarrow as pa
import ray.data
from ray.exceptions import RayError

from adjudge.cluster.session import Session, remote_failure, silence
from adjudge.decisions.questions import Question
from adjudge.errors import FileError
from adjudge.loading.loader import ModelSource, load_model
from adjudge.settings import UNROUNDED
from adjudge.tables.answering import Answers, LocalAnswerer, Profile, profile
from adjudge.tables.cells import ABSENT, cell_text
from adjudge.tables.columns import Cells, Columns
from adjudge.tables.table import Record
from adjudge.tasks.decide.decider import Decider

_CHUNK_BATCHES = 8  # of the model's, so that a chunk outlasts Ray's work on it. A kill loses the work on a chunk
_CHARACTERS_PER_TOKEN = 4
_CHUNKS_PER_REPLICA = 8  # the least, so that a short table is spread too
_STORE_BYTES = 2**24  # for each replica: how far Ray lets the reader, and finished chunks, run ahead of the writer


@dataclass(frozen=True)
class _Job:
    session: Session
    model: ModelSource
    columns: Columns


class _Replica:
    def __init__(self, job: _Job, digest: str) -> None:
        with _loaded(job.session, job.model) as model:
            self.answerer = LocalAnswerer(job.columns, model)
            if digest != model.digest:
                raise FileError(f"the files of {model.name} differ from another node's; give every node the same ones")

    def __call__(self, block: pa.Table) -> pa.Table:
        records = _unpack(block)
        answers = self.answerer.answers(iter(records), range(len(records)), lambda _: None)
        return _pack([cells for cells, _ in answers])


class RemoteModel:
    def __init__(self, session: Session, source: ModelSource, questions: tuple[Question, ...]) -> None:
        """One node loads the model first, for what the command must know of it."""
        silence("ray.data")
        self.session, self.source = session, source
        # Its process ends with the call, which frees the model.
        describe = ray.remote(max_calls=1, **session.placement.options)(_describe)
        with _reported():
            found: tuple[str, Profile] = ray.get(describe.remote(session, source, questions))
        self.digest, self.profile = found


class ClusterAnswerer:
    def __init__(self, columns: Columns, model: RemoteModel) -> None:
        self.columns, self._job = columns, _Job(model.session, model.source, columns)
        self.digest, self._batch_tokens = model.digest, model.profile.batch_tokens

    def answers(self, records: Iterator[Record], places: range, progress: Callable[[int], None]) -> Answers:
        yield from zip(self._cells(places, progress), records, strict=False)

    def _cells(self, places: range, progress: Callable[[int], None]) -> Iterator[Cells]:
        done = 0
        progress(done)
        if places:
            with _reported():
                for block in self._dataset(places).iter_batches(batch_size=None, batch_format="pyarrow"):
                    rows = _unpack(block)
                    done = done + len(rows)
                    progress(done)
                    yield from rows
        if done != len(places):
            raise FileError(f"{self.columns.inputs.table.path} changed during the run; run it again")

    def _dataset(self, places: range) -> ray.data.Dataset:
        placement, context = self._job.session.placement, ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        context.target_max_block_size = 1  # so that each chunk stays a block, and so a task, of its own
        context.execution_options.preserve_order = True
        store = ray.data.ExecutionResources.for_limits(object_store_memory=_STORE_BYTES * placement.replicas)
        context.execution_options.resource_limits = store
        # A reader that is restarted yields the same chunks again, and Ray skips those that it has.
        # It reserves no CPU, since the replicas may hold them all.
        chunks = ray.data.from_items([0]).map_batches(
            _chunks,
            fn_args=(self._job, places, _CHUNK_BATCHES * self._batch_tokens),
            batch_size=None,
            num_cpus=0,
            label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
        )
        return chunks.map_batches(
            _Replica,
            fn_constructor_args=(self._job, self.digest),
            batch_size=None,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(size=min(placement.replicas, len(places))),
            **placement.options,
        )


@contextmanager
def _loaded(session: Session, source: ModelSource) -> Iterator[Decider]:
    """Yield a model that lasts as long as the process. A failure inside names the node."""
    with session.loading() as settings:
        yield load_model(*source, replace(settings, decimals=UNROUNDED), session.calibration).decider


def _describe(session: Session, source: ModelSource, questions: tuple[Question, ...]) -> tuple[str, Profile]:
    with _loaded(session, source) as model:
        return model.digest, profile(model, questions)


def _chunks(_: object, job: _Job, places: range, tokens: int) -> Iterator[pa.Table]:
    """The records, with only the cells that the model reads."""
    inputs = job.columns.inputs
    read, asked = set(inputs.text_columns.values()), sum(question.characters for question in inputs.questions)
    most_rows = ceil(len(places) / (_CHUNKS_PER_REPLICA * job.session.placement.replicas))
    chunk: list[Record] = []
    characters = 0
    with chdir(job.session.folder):
        for record in islice(inputs.table.records(), places.start, places.stop):
            cells = [cell if index in read and cell is not ABSENT else None for index, cell in enumerate(record.cells)]
            chunk.append(record._replace(cells=cells))
            characters += asked + len(inputs.questions) * sum(len(cell_text(cells[index])) for index in read)
            if len(chunk) == most_rows or characters >= _CHARACTERS_PER_TOKEN * tokens:
                yield _pack(chunk)
                chunk, characters = [], 0
    if chunk:
        yield _pack(chunk)


def _pack(rows: list[Any]) -> pa.Table:
    """Pickle rows into one value, since cells of mixed types are no Arrow column."""
    return pa.table({"rows": [pickle.dumps(rows)]})


def _unpack(block: pa.Table) -> list[Any]:
    return [row for packed in block["rows"].to_pylist() for row in pickle.loads(packed)]


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except RayError as error:
        raise remote_failure(str(error)) from error
