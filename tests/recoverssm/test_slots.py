"""The pool of records: its size, and who gets which slot."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from vllm.platforms import current_platform

from support.configs import one_rank, vllm_config
from vllm_overlay.recoverssm.ending import Ending
from vllm_overlay.recoverssm.gdn.layer import RecoverSSMGatedDeltaNet
from vllm_overlay.recoverssm.ops import layout
from vllm_overlay.recoverssm.ops.layout import RecordPool
from vllm_overlay.recoverssm.protocol import bind_layers

GIB = 2**30


@pytest.fixture
def make_slots(as_on_nvidia):
    def make(gib=None, drafts=3, max_num_seqs=1024, device="meta", extensible=False, **arguments):
        speculation = {"method": "ngram", "num_speculative_tokens": drafts}
        config = vllm_config(
            "qwen3_5", use_replayssm=True, speculative_config=speculation,
            max_num_seqs=max_num_seqs, kv_cache_memory_bytes=gib and int(gib * GIB), **arguments,
        )  # fmt: skip
        # vLLM turns this on by default on a GPU, and refuses it on the CPU.
        config.cache_config.enable_extensible_kv_cache = extensible
        with one_rank(config), torch.device("meta"):
            for index in range(3):
                RecoverSSMGatedDeltaNet(config.model_config.hf_text_config, config, f"{index}.gdn")
        # The records go where `folded` is, so a card that is not here holds nothing.
        empty = torch.empty
        with patch("torch.empty", lambda *a, **k: empty(*a, **k | {"device": "meta"})):
            return bind_layers(config, torch.device(device))[0]

    return make


@pytest.mark.parametrize("drafts", [1, 3, 7])
@pytest.mark.parametrize("gib", [1, 6])
def test_records_take_under_eight_percent_of_the_cache(make_slots, gib, drafts):
    slots = make_slots(gib, drafts)
    assert slots.bytes < 0.08 * gib * GIB and slots.pool.rings > 0
    # Four pages of over 2 MiB are the least that a request holds.
    assert slots.pool.requests >= gib * 1024 // 8


@pytest.mark.parametrize(
    ("arguments", "others_gib", "cache_gib"),
    [
        pytest.param({"extensible": True}, 0, 12, id="the whole card"),
        pytest.param({}, 0, 5.6, id="the default share"),
        pytest.param({"gpu_memory_utilization": 0.9}, 0, 4, id="a given share"),
        pytest.param({"extensible": True}, 8, 4, id="beside another process"),
    ],
)
def test_without_a_cache_size_the_card_sets_the_budget(
    make_slots, monkeypatch, arguments, others_gib, cache_gib
):
    """A card of 80 GiB, of which the weights take 64."""
    card = {"mem_get_info": ((16 - others_gib) * GIB, 80 * GIB)}
    card |= {"memory_reserved": 64 * GIB, "memory_allocated": 64 * GIB}
    for name, value in card.items():
        monkeypatch.setitem(vars(current_platform), name, lambda _, value=value: value)
    slots = make_slots(device="cuda", **arguments)
    assert 0.06 < slots.bytes / (cache_gib * GIB) < 0.08


def test_slots_do_not_overlap():
    pool = RecordPool.within(100, requests=9, max_query_len=4)
    table = pool.table()
    assert (pool.rings, pool.records) == (4, 96)
    assert table[:, layout.SIZE].tolist() == [19] * 4 + [4] * 5
    assert (table[1:, layout.BASE] == (table[:, layout.BASE] + table[:, layout.SIZE])[:-1]).all()


def test_rings_go_first_and_come_back(make_slots):
    slots = make_slots(0.05)
    requests, rings = slots.pool.requests, slots.pool.rings
    assert 0 < rings < requests - 1

    def intervals(*indices, is_prefilling=False):
        slots.begin_step(np.array(indices), np.full(len(indices), is_prefilling))
        return slots.rows(len(indices), 1)[:, [layout.INTERVAL, layout.HAS_PENDING]].tolist()

    slots.add("streams", 99, may_defer=False)
    for index in range(requests - 1):
        slots.add(str(index), index, may_defer=True)
    assert intervals(0, is_prefilling=True) == [[1, 0]]
    assert intervals(0, rings, 99) == [[16, 0], [1, 0], [1, 0]]
    assert intervals(99, 0) == [[1, 0], [16, 1]]
    with pytest.raises(RuntimeError, match=f"--max-num-seqs {requests}"):
        slots.add("one too many", 50, may_defer=True)
    slots.remove("0")
    slots.add("next", 0, may_defer=True)
    assert intervals(0) == [[16, 0]]  # Nothing of the last owner waits.


def test_a_request_with_an_ending_gets_a_ring_from_one_that_needs_none(make_slots):
    slots = make_slots(0.05)
    slots.keeps_end_states, last = True, slots.pool.requests - 1
    for index in range(last + 1):  # The last ones spill into the rings.
        slots.add(str(index), index, may_defer=True)
    slots.remove("0")
    slots.add("new", 0, may_defer=True, ending=Ending(1, 99, 64, ()))
    slots.begin_step(np.arange(last + 1), np.zeros(last + 1, bool))
    rows = slots.rows(last + 1, 1)
    assert rows[:, layout.INTERVAL].tolist() == [16] + [1] * last
    assert len({*rows[:, layout.BASE]}) == last + 1


def test_the_pool_grows_to_what_the_cache_holds(make_slots):
    slots = make_slots(0.05, max_num_seqs=20)
    slots.reserve(500)
    assert slots.pool.requests == 20
