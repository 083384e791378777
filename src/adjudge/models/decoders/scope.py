"""A decoder's weights under transformers' names, whatever the file calls them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from adjudge.checkpoint.weights.tensor import Tensor
from adjudge.models import blocks
from adjudge.plan.ops import Value


@dataclass(frozen=True, kw_only=True)
class DecoderScope(blocks.Scope):
    stored_name: Callable[[str], str]
    gguf: bool  # llama.cpp's converter reorders some weights, and folds constants into others
    rope: Tensor
    causal: bool = True
    last: bool = False  # in the last layer, whose results only the selected rows need

    def __contains__(self, name: str) -> bool:
        return self.stored_name(self.prefix + name) in self.weights

    def take(self, name: str, *shape: int) -> Tensor:
        return self.weights.take(self.stored_name(self.prefix + name), *shape)

    def take_squeezed(self, name: str, *shape: int) -> Tensor:
        """`take`, for a tensor that files store with or without axes of length 1."""
        stored = self.stored_name(self.prefix + name)
        found = self.weights.tensors.get(stored)
        alike = found is not None and [n for n in found.shape if n != 1] == [n for n in shape if n != 1]
        tensor = self.weights.take(stored, *(found.shape if found and alike else shape))
        return replace(tensor, data=tensor.data.reshape(*shape[:-1], -1))

    def needed_rows(self, x: Value) -> Value:
        return self.trace.gather_rows(x) if self.last else x
