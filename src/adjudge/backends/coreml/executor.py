"""Running a batch through a compiled package: its sequences go end to end into buckets, which are padded."""

from collections.abc import Iterator

import numpy as np

from adjudge.backends.coreml.interface import INPUT, OPS, SEQUENCES, WEIGHT_FORMATS, Description, output_name
from adjudge.backends.coreml.runtime import Predict
from adjudge.backends.executor import Executor
from adjudge.errors import ClosedError, DeviceError, TokenBudgetError, first_line
from adjudge.plan.batch import Batch, Ints, Outputs
from adjudge.plan.ops import Plan, RowKind

# Sequences that share a bucket also score each other's tokens. At this length that is under a tenth of the work.
_SHARED_TOKENS = 512

# Core ML drops its reference to an input late, on a thread without the GIL, which crashes if that frees the array
# (apple/coremltools#2827). So each executor reuses an array for each bucket, and none is ever freed.
_inputs_in_use: list[Ints] = []


class CoreMlExecutor(Executor):
    backend = "coreml"
    device = "Core ML"

    def __init__(self, plan: Plan, description: Description, predict: Predict) -> None:
        super().__init__(plan, OPS, WEIGHT_FORMATS)
        self.precision = description.precision
        self.batch_tokens = min(_SHARED_TOKENS, max(description.buckets))
        self._channels = description.channels
        self._predict: Predict | None = predict
        self._inputs = {bucket: np.zeros((len(self._channels), bucket), np.int32) for bucket in description.buckets}
        _inputs_in_use.extend(self._inputs.values())
        self._lost: str | None = None

    def run(self, batch: Batch) -> Outputs:
        starts = batch.offsets[RowKind.TOKENS]
        channels = batch.inputs | {SEQUENCES: np.repeat(np.arange(1, len(starts), dtype=np.int32), np.diff(starts))}
        tokens = np.stack([channels[name] for name in self._channels])
        parts = [self._run_bucket(tokens[:, run]) for run in self._runs(batch)]
        by_token = [np.concatenate(matrices, dtype=np.float32) for matrices in zip(*parts, strict=True)]
        outputs = tuple(
            matrix[batch.selected] if value.rows is RowKind.SELECTED else matrix
            for value, matrix in zip(self.plan.outputs, by_token, strict=True)
        )
        # An infinity spoils its whole bucket. After an error, the engine runs the other rows again without it.
        if self.precision == "fp16" and not all(np.isfinite(matrix).all() for matrix in outputs):
            raise DeviceError("the model's values left the range of fp16; use --precision fp32")
        return outputs

    def lost(self) -> str | None:
        return self._lost

    def close(self) -> None:
        self._predict = None

    def _runs(self, batch: Batch) -> Iterator[slice]:
        """The tokens of each call: as many whole sequences as may share one, or a long one alone."""
        start = 0
        for span in batch.spans(RowKind.TOKENS):
            if span.stop - start > self.batch_tokens and span.start > start:
                yield slice(start, span.start)
                start = span.start
        yield slice(start, batch.rows(RowKind.TOKENS))

    def _run_bucket(self, tokens: Ints) -> Outputs:
        length, largest = tokens.shape[1], max(self._inputs)
        if length > largest:
            raise TokenBudgetError(
                f"a row has {length:,} tokens, and the largest Core ML bucket holds {largest:,}; shorten it, "
                "or export larger ones with `adjudge convert --to coreml --buckets`"
            )
        if self._predict is None:
            raise ClosedError("the model is closed; load it again")
        padded = self._inputs[min(bucket for bucket in self._inputs if bucket >= length)]
        padded[:, :length], padded[:, length:] = tokens, 0
        try:
            results = self._predict({INPUT: padded})
        except RuntimeError as error:
            problem = f"Core ML failed: {first_line(error)}; try --device cpu"
            self._lost = None if self._runs_padding(self._predict) else problem
            raise DeviceError(problem) from error
        self._lost = None
        # Copies, since Core ML may use the memory of its results again.
        return tuple(results[output_name(index)][0, :length].copy() for index in range(len(self.plan.outputs)))

    def _runs_padding(self, predict: Predict) -> bool:
        """Core ML's errors do not say whether the batch or the device is at fault, and an empty batch tells."""
        padding = self._inputs[min(self._inputs)]
        padding[:] = 0
        try:
            predict({INPUT: padding})
        except RuntimeError:
            return False
        return True
