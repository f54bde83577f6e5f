"""A prompt's state at its last whole block, which vLLM drops in favour of the one at its tail.

A prompt that differs only near its end, such as another question on a document, needs it. It gets
a block in the table's column for that boundary, where `fill_layouts` finds it.
"""

from collections import defaultdict

from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.request import Request


class LastBoundaries:
    def __init__(self, manager: KVCacheManager) -> None:
        self._pool, self._watermark = manager.block_pool, manager.watermark_blocks
        groups = manager.coordinator.single_type_managers
        self._groups = [group for group in groups if isinstance(group, MambaManager)]
        self._of_this_step: dict[str, set[int]] = defaultdict(set)

    def new_step_starts(self) -> None:
        self._of_this_step.clear()

    def keep(self, request: Request, start: int, new: KVCacheBlocks, reserved_blocks: int) -> None:
        """Add the state to a prefill from `start` that has a checkpoint, if blocks are to spare."""
        name, pool = request.request_id, self._pool
        if pool.get_num_free_blocks() < len(self._groups) + reserved_blocks + self._watermark:
            return
        for group in self._groups:
            offset, _ = group._pending_prefill_checkpoints.get(name, (0, None))
            boundary = (start + offset) // group.block_size * group.block_size
            if not start < boundary < start + offset:
                continue
            blocks, column = group.req_to_blocks[name], boundary // group.block_size - 1
            if blocks[column].is_null:
                (block,) = pool.get_new_blocks(1)
                blocks[column] = new.blocks[group.kv_cache_group_id][column - len(blocks)] = block
            pool.cache_partial_block(
                request, blocks[column], boundary, group.kv_cache_group_id, group.block_size
            )
            group._record_cached_boundary(name, blocks[column])
            self._of_this_step[name].add(blocks[column].block_id)

    def release(self, request: Request) -> None:
        """A request that is preempted in the step that scheduled it never writes the state."""
        name = request.request_id
        if any(name in group._pending_prefill_checkpoints for group in self._groups):
            self._pool.evict_blocks(self._of_this_step.pop(name, set()))
