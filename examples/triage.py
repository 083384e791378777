"""Triage a few support tickets: `make demo`."""

import sys
import time

import adjudge

FALLBACK = "MoritzLaurer/deberta-v3-base-zeroshot-v2.0"

TICKETS = [
    "I was charged twice for my March invoice. Please send the second payment back.",
    "The app crashes every time I open the reports page. Our whole team is blocked!",
    "My parcel was due on Monday and the tracking page has not changed for a week.",
    "I forgot my password and the reset email never arrives.",
]
QUESTIONS = {
    "team": {
        "type": "choice",
        "instructions": "Which team should handle this ticket?",
        "criteria": {
            "billing": "charges, invoices and fees",
            "technical": "bugs, crashes and outages",
            "shipping": "parcels and deliveries",
            "account": "login and passwords",
        },
    },
    "urgency": {"type": "score", "instructions": "How urgent is it?", "criteria": ["can wait", "an emergency"]},
    # A yes/no question is put as a statement, which an NLI model such as the fallback needs.
    "refund": {"type": "noul", "instructions": "The customer wants money back."},
}

try:
    model = adjudge.load()
except adjudge.DownloadError as refusal:
    cause = str(refusal).partition(";")[0]
    print(f"{cause}, so this demo uses {FALLBACK} instead.", file=sys.stderr)
    try:
        model = adjudge.load(FALLBACK)
    except adjudge.DownloadError as error:
        sys.exit(str(error))

with model:
    print(f"{model.name} on {model.device}")
    start = time.perf_counter()
    results = model.decide_many({"state": ticket, "questions": QUESTIONS} for ticket in TICKETS)
    for ticket, result in zip(TICKETS, results, strict=True):
        team, urgency, refund = (result.answers[name] for name in QUESTIONS)
        print(f"\n{ticket}")
        print(f"  team: {team.choice} ({team.answer_confidence:.0%})", end="")
        print(f"   urgency: {urgency.score:.2f} of 1   refund: {refund.noul:.0%}")
    print(f"\n{len(TICKETS) * len(QUESTIONS)} decisions in {time.perf_counter() - start:.1f} s")
