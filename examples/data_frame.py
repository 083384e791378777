"""Count a data frame's tickets by the team that should reply: `python examples/data_frame.py [MODEL]`."""

import sys
from pathlib import Path

import pandas as pd

import adjudge

QUESTIONS = {
    "team": {"type": "choice", "instructions": "Which team?", "criteria": ["billing", "technical", "shipping"]},
    "refund": {"type": "noul", "instructions": "The customer asks for a refund."},
}

tickets = pd.read_csv(Path(__file__).parent / "tickets/new.csv", index_col="id")
with adjudge.load(*sys.argv[1:]) as model:
    tickets = model.decide_frame(tickets, QUESTIONS, text="text")

print(tickets.groupby("team").size().to_string())
print("\nThe least sure:", tickets.loc[tickets["team_probability"].idxmin(), "text"])
