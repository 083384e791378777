"""A real model that is nudged to say what its prompt holds between « and », and then to end its reply.

Run as a module, it is the `adjudge` command with that nudge. A reply then waits at its fourth token while $GATE exists,
and a silent stream gets a comment line every $SILENCE seconds.
"""

import os
import re
import sys
import time
from pathlib import Path

from adjudge.tasks.generate import generation

COMMAND = (sys.executable, "-m", "tests.support.reciting")
FAIL = "fail!"  # in a prompt, fails the fourth token

_extend = generation.Generation.extend


def say(text):
    return [{"role": "user", "content": f"«{text}»"}]


def extend(self, logits):
    vocabulary, step = self._tokenizer, len(self.generated)
    prompt = b"".join(map(vocabulary.token_bytes, self.prompt)).decode(errors="replace")
    if step == 3 and FAIL in prompt:
        raise RuntimeError("the device at /secret/path fell over")
    while step == 3 and "GATE" in os.environ and Path(os.environ["GATE"]).exists():
        time.sleep(0.005)
    if scripts := re.findall("«(.*?)»", prompt, re.DOTALL):
        ids = [*vocabulary.encode(scripts[-1]), vocabulary.eos_id]
        logits[ids[min(step, len(ids) - 1)]] += 50
    return _extend(self, logits)


if __name__ == "__main__":
    from adjudge.cli import main
    from adjudge.server import generating

    generating._SILENCE_SECONDS = float(os.environ.get("SILENCE", "3600"))
    generation.Generation.extend, generation._WAKE_SECONDS = extend, 0
    main()
