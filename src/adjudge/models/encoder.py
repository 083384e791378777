"""What every encoder's architecture provides."""

from collections.abc import Sequence

import msgspec
import numpy as np

from adjudge.checkpoint.config import Size
from adjudge.checkpoint.weights.tensor import Weights
from adjudge.errors import CheckpointError
from adjudge.models.blocks import Scope
from adjudge.plan.batch import Ints, TokenSequence, as_ints
from adjudge.plan.ops import IDS, Plan, Value

TYPES = "token_types"  # 0 in the first text of a pair, and 1 in the second


class EncoderConfig(msgspec.Struct, kw_only=True):
    """An architecture is a subclass, whose fields are the keys of its config.json."""

    vocab_size: Size
    max_position_embeddings: Size

    @property
    def max_tokens(self) -> int:
        """The longest sequence, special tokens included."""
        return self.max_position_embeddings

    @property
    def width(self) -> int:
        """That of a hidden state."""
        raise NotImplementedError

    def hidden_states(self, scope: Scope, selected_only: bool = False) -> Value:
        """Trace the encoder without a head. The result is [tokens, width], or [selected, width]."""
        raise CheckpointError(f"{scope.weights.path} is of an architecture that adjudge runs only as a classifier")

    def classifier(self, weights: Weights, labels: int) -> Plan:
        """Trace the sequence classifier. Its one output is [selected, labels]."""
        raise NotImplementedError

    def sequence(self, ids: Sequence[int], types: Sequence[int] | None = None) -> TokenSequence:
        """Return the inputs for these tokens, with the token that a head reads selected. A lone text needs no types."""
        return TokenSequence([0], **{IDS: as_ints(ids)})


def typed_inputs(ids: Sequence[int], types: Sequence[int] | None = None) -> dict[str, Ints]:
    return {IDS: as_ints(ids), TYPES: np.zeros(len(ids), np.int32) if types is None else as_ints(types)}
