"""A decoder's logits while they stay on the GPU, with their candidates and guessed tokens on the host."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from adjudge.backends.cuda.device import Device
from adjudge.backends.cuda.kernels.candidates import COUNT, FLOOR, GUESS, IDS, RECORD, ROOM, VALUES, find_candidates
from adjudge.checkpoint.weights.tensor import Floats
from adjudge.plan.candidates import Candidates, Draw, ResidentRows

LEAST_WIDTH = 16384  # narrower rows are cheap to copy, and hidden states are narrower

Watch = Callable[[Callable[[], None]], None]  # runs work on the device, and turns its failures into errors of ours


class DeviceLogits(ResidentRows):
    """Memory for one step. Two take turns, so that a step can run while the host reads the last one."""

    def __init__(
        self, device: Device, inputs: int, shape: tuple[int, int], watch: Watch, check: Callable[[Floats], None]
    ) -> None:
        """Make it while the device is `alone`. `check` sees every row that is fetched."""
        rows = shape[0]
        self.inputs = device.pinned((inputs,), torch.int32)
        self.guesses = device.empty((rows,), torch.int32)
        self._device, self._watch, self._check = device, watch, check
        self._logits, self._host_logits = device.empty(shape, torch.float32), device.pinned(shape, torch.float32)
        self._records, self._host_records = (
            make((rows, RECORD), torch.int32) for make in (device.empty, device.pinned)
        )
        self._host_draws = device.pinned((rows, len(Draw._fields)), torch.float32)
        self._draws = device.upload(self._host_draws.zero_())
        self._words = self._host_records.numpy()
        self._wait: Callable[[], None] = lambda: None
        self._logits.copy_(self._host_logits.zero_())
        find_candidates(self._records, self.guesses, self._logits[:1], self._draws)  # which compiles the kernel

    def keep(self, logits: torch.Tensor, draws: Sequence[Draw], long_wait: bool) -> None:
        """During the turn that launched them: queue a copy of the logits, and the search for their candidates."""
        rows = len(draws)
        self._host_draws.numpy()[:rows] = draws
        self._draws[:rows].copy_(self._host_draws[:rows], non_blocking=True)
        self._logits[:rows].copy_(logits[:rows], non_blocking=True)  # the next graph overwrites them
        find_candidates(self._records, self.guesses, self._logits[:rows], self._draws)
        self._host_records[:rows].copy_(self._records[:rows], non_blocking=True)
        self._wait = self._device.mark(long_wait)

    def wait(self) -> None:
        self._watch(self._wait)

    def candidates(self, row: int) -> Candidates | None:
        record = self._words[row]
        count = record[COUNT]
        if count > ROOM:
            return None
        ids, floats = record[IDS : IDS + count], record.view(np.float32)
        order = ids.argsort()
        return Candidates(ids[order], floats[VALUES : VALUES + count][order], float(floats[FLOOR]))

    def guess(self, row: int) -> int:
        return int(self._words[row, GUESS])

    def fetch(self, start: int, stop: int) -> Floats:
        def copy() -> None:
            with self._device.turn():
                self._host_logits[start:stop].copy_(self._logits[start:stop], non_blocking=True)
                wait = self._device.mark(False)
            wait()

        self._watch(copy)
        logits: Floats = self._host_logits[start:stop].numpy().copy()
        self._check(logits)
        return logits
