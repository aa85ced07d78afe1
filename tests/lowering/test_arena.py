"""Activations share the arena by lifetime."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from flashmem_tvm.lowering.arena import Lifetime, place_tensors

LIFETIMES = st.builds(
    lambda size, first, length: Lifetime(size, first, first + length),
    st.integers(1, 5000),
    st.integers(0, 12),
    st.integers(0, 6),
)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(LIFETIMES, max_size=20))
def test_tensors_that_are_alive_together_never_overlap(tensors):
    offsets, size_bytes = place_tensors(tensors)
    placed = list(zip(tensors, offsets, strict=True))
    assert all(at % 128 == 0 and 0 <= at <= size_bytes - each.size_bytes for each, at in placed)
    for (a, a_at), (b, b_at) in itertools.combinations(placed, 2):
        if a.first <= b.last and b.first <= a.last:
            assert a_at + a.size_bytes <= b_at or b_at + b.size_bytes <= a_at


def test_a_chain_needs_room_for_two_tensors():
    assert place_tensors([Lifetime(1024, at, at + 1) for at in range(50)])[1] == 2048
