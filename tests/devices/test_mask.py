from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from berth.devices.gpu import Gpu, apply_mask

CARDS = [Gpu(f"GPU-{name}-ff", i, "A100") for i, name in enumerate(["a1", "a2", "b3", "c4"])]
SLICE = replace(CARDS[3], uuid="MIG-d5-ff", parent=CARDS[3].uuid, alias="MIG-GPU-c4-ff/1/0")


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        *((mask, []) for mask in ("", "-1", "all", "NoDevFiles", "+", "1,1", "GPU-a", "GPU-A1")),
        ("GPU-a1,GPU-a1-ff", []),
        ("2,1", [2, 1]),
        ("0,2,-1,1", [0, 2]),
        ("0,9,1", [0]),
        (" 1, 2 ", [1, 2]),
        ("1gpu2,2x", [1, 2]),
        ("1,", [1]),
        ("GPU-b,GPU-a2", [2, 1]),
        ("GPU-a1, GPU-a2", [0]),
        ("1,GPU-b3", [1]),
        ("GPU-b3,1", [2]),
    ],
)
def test_masks(mask, expected):
    assert [gpu.index for gpu in apply_mask(mask, CARDS, CARDS)] == expected


@pytest.mark.parametrize("mask", ["MIG-d5-ff", "MIG-d5", "MIG-GPU-c4-ff/1/0"])
def test_a_slice_by_either_name(mask):
    assert apply_mask(mask, [*CARDS, SLICE], CARDS) == [SLICE]


@given(st.text("0123,-+ GPUab", max_size=12), st.text("0123,-+ GPUab", max_size=6))
def test_more_entries_never_change_what_the_first_ones_mean(mask, more):
    shown, longer = apply_mask(mask, CARDS, CARDS), apply_mask(f"{mask},{more}", CARDS, CARDS)
    assert len(set(shown)) == len(shown) <= mask.count(",") + 1
    assert longer == [] or longer[: len(shown)] == shown
