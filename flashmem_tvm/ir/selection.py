"""The declared kernels that choose the best tokens from one token's logits."""

from dataclasses import dataclass

from flashmem_tvm.ir.declared import Declared

CANDIDATES = 64  # of a vocabulary that has as many
KEY_BYTES = 8
# With twice as many parts as candidates, few tokens beyond the candidates need to be ranked.
_PARTS = 128
_MOST_IN_PART = 3072


@dataclass(frozen=True)
class SelectParts(Declared):
    """Deals the `width` logits in `x` into parts, and leaves the best of each in `parts`.

    `sampling` is 1 / temperature and the penalty. `seen` has `seen_words` words, a size, and a bit
    for each token: if that is set, a positive logit is divided by the penalty, and any other is
    multiplied by it. `count` is at most 64, and at most `width`.
    """

    width: int
    count: int

    @property
    def parts(self) -> int:
        needed = -(-self.width // (_MOST_IN_PART * _PARTS)) * _PARTS
        return 1 if self.width <= _MOST_IN_PART else needed

    @property
    def most_ranked(self) -> int:
        """The part with the nth best token at its head has at most count - n + 1 candidates."""
        return sum(self.count - rank for rank in range(min(self.parts, self.count)))

    @property
    def parts_bytes(self) -> int:
        """A row of keys for each rank, a row of sums, and room for the join to work in."""
        return ((self.count + 1) * self.parts + self.most_ranked) * KEY_BYTES


@dataclass(frozen=True)
class JoinSelection(Declared):
    """`y`, of 2 * count + 1 words, from `parts` and `sampling`.

    It holds the best tokens, best first, then their penalised logits, and then the sum over all
    tokens of exp((logit - best) / temperature). A tie goes to the lower token, and NaN beats all.
    """

    parts: SelectParts
