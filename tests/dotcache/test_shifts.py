"""The mean key after an image, whose tokens take fewer rotary positions than they are."""

from dataclasses import replace

import pytest
import torch

from support.coded_cache import Case, error
from support.paged import Ragged
from vllm_overlay.common.attention.ops.geometry import Geometry
from vllm_overlay.common.attention.ops.reference import attend
from vllm_overlay.dotcache.ops import decode, extend, reference
from vllm_overlay.dotcache.ops.basis import rotate_back
from vllm_overlay.dotcache.ops.encode import encode
from vllm_overlay.dotcache.ops.positions import find_shifts

# Text, an image of 24 by 24 tokens, and text that goes on from its last column.
ROTARY = torch.tensor([*range(20), *[*range(20, 44)] * 24, *range(44, 350)])
LENGTH = len(ROTARY)


@pytest.mark.parametrize(("size", "key_bits"), [(64, 4), (256, 8)])
def test_keys_after_an_image_take_the_mean_of_their_rotary_position(device, size, key_bits):
    batch = Ragged([LENGTH], [1], 48, device)
    case, rotary = Case(Geometry(2, 1, size, 1), key_bits, batch), ROTARY.to(device)
    means = rotate_back(case.basis.key_means.float()) / case.basis.key_gain
    keys = (means[(rotary + 40) // 256] + torch.randn_like(case.keys[0])).bfloat16()
    cache, shifts = replace(case.coded, shifted=True), batch.seq_lens.new_empty(LENGTH)
    for first, end in ((0, 300), (300, 768), (768, 800), (800, LENGTH)):
        offsets, own = shifts.new_tensor([0, end - first]), slice(first, end)
        find_shifts(offsets, shifts.new_tensor([end]), rotary[own], batch.table, cache, shifts)
        places = torch.arange(first, end, dtype=torch.int32, device=device)
        slots = case.slots(0)[own].clone()
        encode(keys[own].clone(), case.values[0][own].clone(), cache, slots, places, shifts=shifts)

    codes, wanted_shifts = case.stored(0), reference.shifts_for(rotary)
    assert wanted_shifts[::256].tolist() == [0, 1, 2, 2]
    assert torch.equal(codes[1].shifts.long(), wanted_shifts)
    stored = torch.stack(reference.decode(*codes, case.basis))
    by_index = reference.encode(keys, case.values[0], case.basis, case.form)
    text = slice(768, None)
    worse = error(reference.decode(*by_index, case.basis)[0][text], keys[text].double())
    assert error(stored[0, text], keys[text].double()) < worse / 2

    assert error(case.dequantize(0), stored.double()) < 6e-3
    out, wanted = torch.empty_like(case.query), attend(case.query.float(), *stored, 0.07).double()
    decode.attend(case.query, cache, batch.table, case.plan(items=3), 0.07, out)
    assert error(out, wanted) < 6e-3
    schedule = extend.make_schedule(case.geometry, 2, 1, device, 0)
    schedule.refresh(batch.query_start_loc, batch.seq_lens + 1, batch.table, 1, 1)
    lse = torch.full((2, 1), -1e4, device=device)
    extend.add_context(case.query, cache, batch.table, schedule, 0.07, out.zero_(), lse)
    assert error(out, wanted) < 2e-2
