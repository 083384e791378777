"""The accuracy and speed of zero-shot classifiers: `python -m benchmarks.zero_shot DATA [MODEL]...`.

DATA is a folder with CLINC150's `clinc150-val.csv`, whose columns are text, label and domain. Each text chooses between
its intent and four others of its domain. banking77 would not do, since some of these models were trained on it.
"""

import argparse
import random
import time
from pathlib import Path

import adjudge
from benchmarks.encoders import read_rows
from benchmarks.report import print_row

MODELS = [
    "MoritzLaurer/deberta-v3-xsmall-zeroshot-v1.1-all-33",
    "cross-encoder/nli-deberta-v3-small",
    "MoritzLaurer/deberta-v3-base-zeroshot-v2.0",
    "facebook/bart-large-mnli",
]
_OPTIONS = 5


def as_request(row: dict[str, str], rows: list[dict[str, str]]) -> dict[str, object]:
    others = sorted({each["label"] for each in rows if each["domain"] == row["domain"]} - {row["label"]})
    labels = sorted([row["label"], *random.Random(row["text"]).sample(others, _OPTIONS - 1)])
    options = [label.replace("_", " ") for label in labels]
    question = {"type": "choice", "instructions": "This request is about", "criteria": options}
    return {"state": row["text"], "questions": {"intent": question}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--rows", type=int, default=200)
    options = parser.parse_args()
    rows = read_rows(options.data / "clinc150-val.csv")
    sample = rows[: options.rows]
    requests = [as_request(row, rows) for row in sample]
    print_row(["Model", f"Right of {len(sample)}", "Decisions/s"], header=True)
    for source in options.models:
        with adjudge.load(source, device="cpu") as model:
            start = time.perf_counter()
            choices = [result.answers["intent"].choice for result in model.decide_many(requests)]
            rate = len(sample) / (time.perf_counter() - start)
        right = sum(choice == row["label"].replace("_", " ") for choice, row in zip(choices, sample, strict=True))
        print_row([source, str(right), f"{rate:.1f}"])


if __name__ == "__main__":
    main()
