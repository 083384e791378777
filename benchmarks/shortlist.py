"""An NLI model on banking77's 77 labels, with and without a shortlist: `python -m benchmarks.shortlist FOLDER`.

FOLDER holds banking77-test.csv, with the columns text and label. The two take turns on the same random rows.
"""

import argparse
import csv
import random
import time
from pathlib import Path

import adjudge
from benchmarks.report import print_row

_TURN_ROWS = 8


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="MoritzLaurer/deberta-v3-base-zeroshot-v2.0")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rows", type=int, default=240)
    parser.add_argument("--precision", default="auto")
    flags = parser.parse_args()
    with (flags.folder / "banking77-test.csv").open(newline="", encoding="utf-8") as file:
        table = [(row["text"], row["label"].replace("_", " ")) for row in csv.DictReader(file)]
    rows, labels = random.Random(0).sample(table, flags.rows), sorted({label for _, label in table})
    questions = {"intent": {"type": "choice", "instructions": "This message is about", "criteria": labels}}

    shared = {"device": "cpu", "precision": flags.precision}
    with (
        adjudge.load(flags.model, **shared) as whole,
        adjudge.load(flags.model, shortlist=flags.embedder, **shared) as short,
    ):
        print(f"{whole.name} on {whole.device}, {whole.precision}: {len(rows)} rows, {len(labels)} labels\n")
        # These page the weights in, and embed the labels.
        whole.decide("Hello", {"warm": {"type": "noul"}})
        short.decide("Hello", questions)
        seconds, results = {whole: 0.0, short: 0.0}, {whole: [], short: []}
        for turn, first in enumerate(range(0, len(rows), _TURN_ROWS)):
            for model in (short, whole) if turn % 2 else (whole, short):
                start = time.perf_counter()
                results[model] += model.decide_many([text for text, _ in rows[first : first + _TURN_ROWS]], questions)
                seconds[model] += time.perf_counter() - start

    right = {
        model: [result.answers["intent"].choice == label for result, (_, label) in zip(own, rows, strict=True)]
        for model, own in results.items()
    }
    print_row(["Options read", "Rows a second", "Speed", "Accuracy"], header=True)
    for name, model in ("All", whole), ("A shortlist", short):
        speed, accuracy = seconds[whole] / seconds[model], sum(right[model]) / len(rows)
        print_row([name, f"{len(rows) / seconds[model]:.2f}", f"{speed:.2f}", f"{accuracy:.1%}"])
    pairs = list(zip(right[whole], right[short], strict=True))
    lost = sum(
        label in result.usage.left_out["intent"] for result, (_, label) in zip(results[short], rows, strict=True)
    )
    print(
        f"\nThe shortlist mended {pairs.count((False, True))} rows and spoiled {pairs.count((True, False))}.", end=" "
    )
    print(f"It lacked the label in {lost}.")
    tokens = {model: sum(result.usage.input_tokens for result in own) for model, own in results.items()}
    print(f"Without it, {tokens[whole] / tokens[short]:.2f} times as many tokens are read.")


if __name__ == "__main__":
    main()
