"""A user's process: `hub_client.py load|pull [SOURCE[:VARIANT]]...` prints what became of each, as one JSON line.

`hub_client.py locate SOURCE...` only downloads, even a GGUF that holds no model.

The hubs' libraries read their variables once, on import, so each case needs a process of its own.
"""

import json
import os
import sys
from dataclasses import replace

import adjudge
from adjudge.checkpoint.sources.source import locate
from adjudge.loading.families import catalog


def stay_on_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        print(f"something tried to reach {arguments[0]}", file=sys.stderr, flush=True)
        os._exit(3)  # an exception could be swallowed


def outcome(action, argument):
    source, _, variant = (part or None for part in argument.partition(":"))
    try:
        if action == "locate":
            return locate(argument, None, replace(catalog(), vet_gguf=lambda gguf: None)).name
        if action == "pull":
            locate(source, variant, catalog(), refresh=True)
        with adjudge.load(source, variant, device="cpu", allow_truncation=True) as model:
            result = model.decide("refund " * 600, {"late": {"type": "noul"}})
    except adjudge.AdjudgeError as error:
        return f"{type(error).__name__}: {error}"
    return [result.model, result.usage.input_tokens]


if __name__ == "__main__":
    sys.addaudithook(stay_on_loopback)
    print(json.dumps([outcome(sys.argv[1], argument) for argument in sys.argv[2:]]))
