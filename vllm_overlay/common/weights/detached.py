"""Stops the use of a store that would find old weights' blocks by their tokens.

Skipping its hits would not do: engines on the old weights would then read what this one stores.
"""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.logger import init_logger
from vllm.v1.core.sched.output import SchedulerOutput

from vllm_overlay.common import connectors

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler

logger = init_logger("vllm." + __name__)


class Detached(KVConnectorBase_V1, SupportsHMA):
    """A connector's side in the scheduler. It sees no more requests, and ends what it has begun."""

    def __init__(self, inner: KVConnectorBase_V1) -> None:
        super().__init__(inner._vllm_config, inner.role, inner._kv_cache_config)
        self._inner = inner

    def get_num_new_matched_tokens(self, *_: object, **__: object) -> tuple[int, bool]:
        return 0, False

    def request_finished_all_groups(self, *_: object, **__: object) -> tuple[bool, None]:
        return False, None

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Any:
        return self._inner.build_connector_meta(SchedulerOutput.make_empty())

    def update_connector_output(self, connector_output: object) -> None:
        self._inner.update_connector_output(connector_output)

    def has_pending_push_work(self) -> bool:
        return bool(self._inner.has_pending_push_work())

    def take_events(self) -> Iterable[Any]:
        return self._inner.take_events()

    def reset_cache(self) -> bool | None:
        return self._inner.reset_cache()

    def shutdown(self) -> None:
        self._inner.shutdown()

    def _nothing(self, *_: object, **__: object) -> None:
        pass

    update_state_after_alloc = _nothing
    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing  # A worker's.


def detach_stores_keyed_by_tokens(scheduler: "Scheduler") -> None:
    if scheduler.connector is not None:
        configured = iter(connectors.configured(scheduler.vllm_config))
        scheduler.connector = _with_stores_detached(scheduler.connector, configured)


def _with_stores_detached(
    connector: KVConnectorBase_V1, configured: Iterator[tuple[str, dict[str, Any]]]
) -> KVConnectorBase_V1:
    if type(connector) is MultiConnector:
        children = connector._connectors
        children[:] = [_with_stores_detached(child, configured) for child in children]
        return connector
    name, options = next(configured)
    keeps_nothing = name in (*connectors.POINT_TO_POINT, *connectors.LOCAL)
    if (
        keeps_nothing
        or connectors.is_keyed_by_block_hash(name, options)
        or isinstance(connector, Detached)
    ):
        return connector
    logger.warning(
        "%s cannot tell one set of weights' blocks from another's, so this engine no longer loads "
        "or stores through it. Use a connector that is keyed by block hashes: %s.",
        name,
        ", ".join(connectors.KEYED_BY_BLOCK_HASH),
    )
    return Detached(connector)
