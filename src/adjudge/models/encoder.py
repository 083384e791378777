"""What every encoder's architecture provides."""

from collections.abc import Sequence

import msgspec

from adjudge.checkpoint.config import Size
from adjudge.checkpoint.weights.tensor import Weights
from adjudge.plan.batch import TokenSequence
from adjudge.plan.ops import IDS, Plan


class EncoderConfig(msgspec.Struct, kw_only=True):
    """An architecture is a subclass, whose fields are the keys of its config.json."""

    vocab_size: Size
    max_position_embeddings: Size

    def classifier(self, weights: Weights, labels: int) -> Plan:
        """Trace the sequence classifier. Its one output is [selected, labels]."""
        raise NotImplementedError

    def sequence(self, ids: Sequence[int]) -> TokenSequence:
        """Return the inputs for these tokens, with the token that a head reads selected."""
        return TokenSequence([0], **{IDS: ids})
