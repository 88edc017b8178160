"""What a model asks of a fused attention kernel, and what such a kernel provides."""

from typing import NamedTuple, Protocol, Self

from pegasus.backend.ops import Tensor


class AttentionNeeds(NamedTuple):
    """Decides whether a kernel can serve a model."""

    num_heads: int
    head_width: int
    precision: str
    dropout_rate: float = 0.0
    bias_width: int = 0  # Above 0, self-attention adds a bias, in rows up to this wide.


class AttentionCall(NamedTuple):
    """All that a kernel takes beside the queries, keys and values."""

    segments: Tensor  # int32 [rows, width], of the queries. A row's examples count up by one.
    key_segments: Tensor | None = None  # None in self-attention.
    causal: bool = False  # An example's slots are in order, so a kernel needs no positions.
    bias_HxQxK: Tensor | None = None  # Each element depends only on the distance k - q.
    scale: float = 1.0  # Of the queries.
    dropout_rate: float = 0.0
    dropout_seed: int = 0


class AttentionKernel(Protocol):
    """Attention within the examples of packed rows, which never holds the scores of all pairs."""

    @property
    def name(self) -> str: ...

    def obstacle(self, needs: AttentionNeeds) -> str:
        """Says why it cannot serve, or returns "" if it can."""

    def for_rows(self, examples_a_row: int) -> Self:
        """Returns the kernel for rows that hold up to so many examples."""

    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, call: AttentionCall
    ) -> Tensor:
        """Takes and returns [rows, heads, width, d]. Padding gets values that are finite."""
