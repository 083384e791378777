"""`adjudge batch` against the bare engine, and `decide_frame` against `decide_many`: `python -m benchmarks.tables`.

The engine gets every row tokenized and queued beforehand. `batch` is timed from opening the table to the closed output.
"""

import argparse
import csv
import json
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pyarrow as pa

import adjudge
from adjudge.decisions.request import parse_request
from adjudge.loading.loader import load_model
from adjudge.settings import UNROUNDED, Settings
from adjudge.tables.answering import LocalAnswerer
from adjudge.tables.batch import TableRun
from adjudge.tables.columns import Columns
from adjudge.tables.inputs import Inputs
from tests.support import recorded
from tests.support.standins import standin


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="the default is the base stand-in")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    tickets = recorded.requests("tickets-250")
    questions = {name: tickets[0]["questions"][name] for name in ("team", "refund")}
    texts = [f"Ticket {i}: {tickets[i % len(tickets)]['state']}" for i in range(flags.rows)]  # equal rows run once
    source = flags.model or standin("base")
    loaded = load_model(source, None, Settings(flags.device, decimals=UNROUNDED))
    with closing(loaded.decider) as model, tempfile.TemporaryDirectory() as scratch:
        table, asked, output = (Path(scratch, name) for name in ("in.csv", "questions.json", "out.csv"))
        asked.write_text(json.dumps(questions))
        with table.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("id", "text"), *enumerate(texts)])

        def engine(texts=texts):
            decisions = [model.prepare(parse_request({"state": text, "questions": questions})) for text in texts]
            start = time.perf_counter()
            model.submit(*decisions)
            for decision in decisions:
                decision.job.result()
            return time.perf_counter() - start

        def batch():
            start = time.perf_counter()
            TableRun(LocalAnswerer(Columns(Inputs(table, asked), Settings()), model)).run(
                output, False, lambda *_: None
            )
            return time.perf_counter() - start

        print(f"{model.name} ({model.digest[:8]}) on {model.executor.device}")
        engine(texts[:2])  # pages the weights in
        share = compare(batch, engine, flags.rows, flags.rounds)
        print(f"batch reaches {share:.1%} of the engine's throughput")

    frame = pa.table({"id": range(len(texts)), "text": texts})
    with adjudge.load(source, device=flags.device) as model:

        def decide_many():
            start = time.perf_counter()
            list(model.decide_many(texts, questions))
            return time.perf_counter() - start

        def decide_frame(frame=frame):
            start = time.perf_counter()
            model.decide_frame(frame, questions, progress=False)
            return time.perf_counter() - start

        decide_frame(frame[:2])
        share = compare(decide_frame, decide_many, flags.rows, flags.rounds)
        print(f"decide_frame reaches {share:.1%} of decide_many's throughput")


def compare(own, peer, rows, rounds):
    """Return the median of one function's speed over the other's. They take turns, and return their seconds."""
    shares = []
    for number in range(rounds):
        seconds = {run: run() for run in ((own, peer) if number % 2 else (peer, own))}
        shares.append(seconds[peer] / seconds[own])
        print(*(f"{run.__name__} {rows / seconds[run]:,.2f} rows/s" for run in (peer, own)), sep=", ")
    return statistics.median(shares)


if __name__ == "__main__":
    main()
