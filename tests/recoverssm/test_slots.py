"""The pool of records: its size, and who gets which slot."""

import numpy as np
import pytest
import torch

from support.configs import one_rank, vllm_config
from vllm_overlay.recoverssm.hooks import gdn_layer_class
from vllm_overlay.recoverssm.ops import batch
from vllm_overlay.recoverssm.slots import Pool, Slots

GIB = 2**30


@pytest.fixture
def make_slots(as_on_nvidia):
    def make(gib, drafts=3, most=1024):
        speculation = {"method": "ngram", "num_speculative_tokens": drafts}
        config = vllm_config(
            "qwen3_5", use_replayssm=True, speculative_config=speculation, max_num_seqs=most,
            kv_cache_memory_bytes=int(gib * GIB),
        )  # fmt: skip
        with one_rank(config), torch.device("meta"):
            for index in range(3):
                gdn_layer_class(config)(config.model_config.hf_text_config, config, f"{index}.gdn")
        return Slots(config, torch.device("meta"))

    return make


@pytest.mark.parametrize("drafts", [1, 3, 7])
@pytest.mark.parametrize("gib", [1, 6])
def test_records_take_under_eight_percent_of_the_cache(make_slots, gib, drafts):
    slots = make_slots(gib, drafts)
    assert slots.bytes < 0.08 * gib * GIB and slots.pool.rings > 0
    # Four pages of over 2 MiB are the least that a request holds.
    assert slots.pool.requests >= gib * 1024 // 8


def test_slots_do_not_overlap():
    pool = Pool.within(100, requests=9, window=4)
    table = pool.table()
    assert (pool.rings, pool.records) == (4, 96)
    assert table[:, batch.SIZE].tolist() == [19] * 4 + [4] * 5
    assert (table[1:, batch.BASE] == (table[:, batch.BASE] + table[:, batch.SIZE])[:-1]).all()


def test_rings_go_first_and_come_back(make_slots):
    slots = make_slots(0.05)
    requests, rings = slots.pool.requests, slots.pool.rings
    assert 0 < rings < requests - 1

    def intervals(*indices, in_prompt=False):
        slots.begin_step(np.array(indices), np.full(len(indices), in_prompt))
        return slots.rows(len(indices))[:, [batch.INTERVAL, batch.WAITS]].tolist()

    slots.add("streams", 99, may_wait=False)
    for index in range(requests - 1):
        slots.add(str(index), index, may_wait=True)
    assert intervals(0, in_prompt=True) == [[1, 0]]
    assert intervals(0, rings, 99) == [[16, 0], [1, 0], [1, 0]]
    assert intervals(99, 0) == [[1, 0], [16, 1]]
    with pytest.raises(RuntimeError, match=f"--max-num-seqs {requests}"):
        slots.add("one too many", 50, may_wait=True)
    slots.remove("0")
    slots.add("next", 0, may_wait=True)
    assert intervals(0) == [[16, 0]]  # Nothing of the last owner waits.


def test_the_pool_grows_to_what_the_cache_holds(make_slots):
    slots = make_slots(0.05, most=20)
    slots.hold(500)
    assert slots.pool.requests == 20
