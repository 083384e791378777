"""What `adjudge train` reaches on banking77 and CLINC150, and how fast: `python -m benchmarks.training DATA`.

DATA holds banking77-{train,test}.csv, clinc150-{train,test}.csv and clinc150-oos-test.csv, with the columns text and
label. The accuracy runs embed each file once, and fit as the command does. The speed runs time the commands themselves.
"""

import argparse
import csv
import json
import logging
import os
import random
import statistics
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from scipy.special import softmax

from adjudge.decisions.questions import parse_question
from adjudge.engine.job import Job
from adjudge.loading.bases import DEFAULT_BASE
from adjudge.loading.loader import load_model
from adjudge.settings import Settings
from adjudge.tables.examples import Example
from adjudge.training.features import embedding_table
from adjudge.training.texts import distinct_texts
from adjudge.training.trainer import learn
from benchmarks.report import print_row
from tests.support.commands import COMMAND
from tests.support.standins import standin

MAX_ERROR = 0.05
PEER_OPTIONS = 8


def read_rows(data, name):
    with (data / f"{name}.csv").open(newline="", encoding="utf-8") as file:
        return [(row["text"], row["label"]) for row in csv.DictReader(file)]


def write_rows(path, header, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


class Embeddings:
    """The base's vector for each text, computed once."""

    def __init__(self, model, data, cache):
        self.model, self._data, self._cache = model, data, cache
        self._vectors, self._options = {}, {}

    def rows(self, name):
        rows, path = read_rows(self._data, name), self._cache / f"{name}-{self.model.digest[:12]}.npy"
        texts = [text for text, _ in rows]
        if not path.exists():
            np.save(path, self._embed(texts, self.model.family.state_prompt))
        self._vectors.update(zip(texts, np.load(path), strict=True))
        return rows

    def of_states(self, texts):
        return np.stack([self._vectors[text] for text in texts])

    def of_options(self, texts):
        new = [text for text in texts if text not in self._options]
        self._options.update(zip(new, self._embed(new, self.model.family.option_prompt), strict=True))
        return np.stack([self._options[text] for text in texts])

    def _embed(self, texts, prompt):
        family = self.model.family
        job = Job([family.sequence(family.encode_state(prompt + text)) for text in texts])
        self.model.engine.submit([job])
        return family.directions(job.result(), prompt)


def train(embeddings, rows):
    """As from a plain table: the model knows only the labels that its rows have."""
    labels = sorted({label for _, label in rows})
    question = parse_question("label", {"type": "choice", "criteria": labels})
    texts = distinct_texts([Example("", text, {"label": labels.index(label)}, False) for text, label in rows])
    vectors = embeddings.of_states([text.state for text in texts])
    [learned] = learn([embedding_table([question], texts, vectors, embeddings.of_options)], MAX_ERROR)
    return learned


def judge(learned, embeddings, rows):
    """Return, for each row, whether the answer is right and whether it needs review."""
    vectors, index, stored = embeddings.of_states([text for text, _ in rows]), learned.index, learned.stored
    logits, familiarity = learned.fit.head.logits(index.closeness(vectors, vectors @ index.rows.T.astype(np.float32)))
    answers = [learned.question.options[best].key for best in logits.argmax(axis=1)]
    unsure = np.array([stored.rule.reviews(best) for best in softmax(logits, axis=1).max(axis=1)])
    return np.array(answers) == [label for _, label in rows], unsure | (familiarity < stored.least_familiarity)


def figures(right, review):
    return right.mean(), 1 - review.mean(), np.count_nonzero(~right & ~review) / max(1, np.count_nonzero(~review))


def accuracy(flags, scratch):
    logging.getLogger("adjudge").setLevel(logging.ERROR)
    with closing(load_model(flags.base, None, Settings(flags.device, threads=flags.threads)).decider) as model:
        embeddings = Embeddings(model, flags.data, flags.cache or scratch)
        pool, test = embeddings.rows("banking77-train"), embeddings.rows("banking77-test")
        print(f"banking77 on {model.name}, at --max-error {MAX_ERROR}: the mean and the range of random samples")
        print_row(["Rows", "Samples", "Accuracy", "Automated", "Error among those", "Samples over"], header=True)
        for size, samples in (385, flags.samples), (2000, flags.samples), (len(pool), 1):
            found = []
            for seed in range(samples):
                learned = train(embeddings, random.Random(seed).sample(pool, size))
                found.append(figures(*judge(learned, embeddings, test)))
            cells = [f"{np.mean(each):.1%} ({min(each):.1%} to {max(each):.1%})" for each in zip(*found, strict=True)]
            print_row([f"{size:,}", str(samples), *cells, str(sum(error > MAX_ERROR for *_, error in found))])
        stored = learned.stored
        print(f"cross-validated on all rows: {stored.accuracy_before:.1%} before, {stored.accuracy_after:.1%} after")

        strangers = embeddings.rows("clinc150-oos-test")
        print(f"it marks {judge(learned, embeddings, strangers)[1].mean():.1%} of CLINC150's out-of-scope rows")
        learned = train(embeddings, embeddings.rows("clinc150-train"))
        right, automated, error = figures(*judge(learned, embeddings, embeddings.rows("clinc150-test")))
        print(f"CLINC150: accuracy {right:.1%}; marks {1 - automated:.1%}, with an error of {error:.1%} among the rest")
        print(f"it marks {judge(learned, embeddings, strangers)[1].mean():.1%} of the out-of-scope rows")


def timed(flags, *arguments):
    """Run a command, and return its seconds and its peak memory in bytes."""
    shared = ["--device", flags.device, *(["--threads", flags.threads] if flags.threads else [])]
    start = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([*COMMAND, *map(str, [*arguments, *shared])], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise SystemExit(log.read().decode())
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def speed(flags, scratch):
    chance = random.Random(0)
    pool, test = (read_rows(flags.data, f"banking77-{split}") for split in ("train", "test"))
    table, folder = (
        write_rows(scratch / "train.csv", ("text", "label"), chance.sample(pool, flags.rows)),
        scratch / "model",
    )
    seconds, memory = timed(flags, "train", flags.base, table, "--output", folder)
    size = sum(path.stat().st_size for path in folder.iterdir())
    print(
        f"train on {flags.rows:,} rows: {seconds:.1f} s and {memory / 1e6:,.0f} MB; the folder has {size / 1e6:.1f} MB"
    )

    labels = chance.sample(sorted({label.replace("_", " ") for _, label in pool}), PEER_OPTIONS)
    questions = scratch / "questions.json"
    question = {"type": "choice", "instructions": "What does the customer want?", "criteria": labels}
    questions.write_text(json.dumps({"intent": question}))
    rows = chance.sample(test, min(flags.rows, len(test)))
    # Each gets rows for about as long as the other. The time for one row, which is mostly the start, is taken off.
    cases = {
        "trained, all labels": (rows, folder),
        f"stand-in, {PEER_OPTIONS} options": (
            rows[: 2 + len(rows) // 100],
            flags.peer or standin("large"),
            "--questions",
            questions,
        ),
    }

    def batch(rows, model, *more):
        output = scratch / "out.csv"
        output.unlink(missing_ok=True)
        table = write_rows(scratch / "new.csv", ("id", "text"), enumerate(text for text, _ in rows))
        return timed(flags, "batch", model, table, "--output", output, *more)[0]

    rates = {name: [] for name in cases}
    for rows, *model in cases.values():
        batch(rows[:1], *model)  # pages the weights in
    for _ in range(flags.rounds):
        for name, (rows, *model) in cases.items():
            rates[name].append((len(rows) - 1) / (batch(rows, *model) - batch(rows[:1], *model)))
    print_row(["`batch`", "Rows a second"], header=True)
    for name, own in rates.items():
        print_row([name, f"{statistics.median(own):,.2f}"])
    ratios = [ours / theirs for ours, theirs in zip(*rates.values(), strict=True)]
    print(f"{statistics.median(ratios):.0f} times the rows a second ({min(ratios):.0f} to {max(ratios):.0f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=["accuracy", "speed"])
    parser.add_argument("--base", default=DEFAULT_BASE, help="an embedder")
    parser.add_argument("--peer", help="the default is the large stand-in")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--samples", type=int, default=100, help="of each size, for the accuracy")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the embeddings between runs")
    parser.add_argument("--rows", type=int, default=10_000, help="to train on, for the speed")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for part in accuracy, speed:
            if flags.only in (None, part.__name__):
                part(flags, Path(scratch))


if __name__ == "__main__":
    main()
