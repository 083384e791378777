"""Texts that even a random encoder can tell apart: each label's have their own letters."""

import csv
import random
from pathlib import Path

LETTERS = {"billing": "abcdefgh", "shipping": "ijklmnop", "technical": "qrstuvwx"}
STRANGER = "1 1 1 2 1 1 1 1"


def labelled(count, seed=0):
    chance, labels = random.Random(seed), list(LETTERS)
    return [(" ".join(chance.choices(LETTERS[labels[i % 3]], k=8)), labels[i % 3]) for i in range(count)]


def write_csv(name, rows, header=("text", "label")):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return name


def read_csv(name):
    with Path(name).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
