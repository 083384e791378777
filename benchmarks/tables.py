"""`adjudge batch` against the bare engine on the same rows: `python -m benchmarks.tables`.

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

from adjudge.decisions.request import parse_request
from adjudge.loading.loader import load_model
from adjudge.settings import Settings
from adjudge.tables.answering import LocalAnswerer
from adjudge.tables.batch import TableRun
from adjudge.tables.columns import Columns
from adjudge.tables.inputs import Inputs
from adjudge.tables.stream import UNROUNDED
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
    loaded = load_model(flags.model or standin("base"), None, Settings(flags.device, decimals=UNROUNDED))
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
        shares = []
        for number in range(flags.rounds):
            seconds = {run: run() for run in ((batch, engine) if number % 2 else (engine, batch))}
            shares.append(seconds[engine] / seconds[batch])
            print(*(f"{run.__name__} {flags.rows / seconds[run]:,.2f} rows/s" for run in (engine, batch)), sep=", ")
        print(f"batch reaches {statistics.median(shares):.1%} of the engine's throughput")


if __name__ == "__main__":
    main()
