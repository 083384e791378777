"""The real server, with a gate before the kernels, so that tests decide what is queued behind what."""

import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from tests.server.process import Server, wait_until

POISON = "[PAD]"  # a batch with this token fails


class GatedServer(Server):
    def __init__(self, gate, *arguments, command=(sys.executable, "-m", __name__, "serve")):
        self._gate = gate
        super().__init__(*arguments, command=command, env={"GATE": str(gate)})

    @contextmanager
    def held(self):
        """Inside, a batch of one request is stuck in the model, and all others queue. Yields that request's socket."""
        self._gate.touch()
        before = self.metric("adjudge_batches_total")
        with self.begin("/v1/noul", {"claim": "first"}) as first:
            wait_until(lambda: self.metric("adjudge_batches_total") > before)
            try:
                yield first
            finally:
                self.release()

    def release(self):
        self._gate.unlink(missing_ok=True)

    def wait_for_queue(self, depth):
        wait_until(lambda: self.metric("adjudge_queue_depth") == depth)

    @property
    def batches(self):
        """The lengths of the rows in each batch that has begun."""
        return [list(map(int, line.split()[1:])) for line in self.log.splitlines() if line.startswith("batch ")]


def main():
    from tokenizers import Tokenizer

    from adjudge import cli
    from adjudge.backends.cpu.executor import CpuExecutor
    from adjudge.backends.cpu.self_check import chosen_isa
    from adjudge.plan.ops import RowKind

    run, poison = CpuExecutor.run, Tokenizer.from_file(f"{sys.argv[2]}/tokenizer/tokenizer.json").token_to_id(POISON)

    def gated_run(executor, batch):
        lengths = " ".join(str(span.stop - span.start) for span in batch.spans(RowKind.TOKENS))
        sys.stderr.write(f"batch {lengths}\n")
        while Path(os.environ["GATE"]).exists():
            time.sleep(0.005)
        if poison in batch.inputs["ids"]:
            raise RuntimeError("the device at /secret/path fell over")
        return run(executor, batch)

    chosen_isa()  # its self-check runs batches of its own, once
    CpuExecutor.run = gated_run
    cli.main()


if __name__ == "__main__":
    main()
