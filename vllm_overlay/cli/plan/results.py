"""What `plan` is asked, and what it answers."""

from dataclasses import dataclass, field
from typing import Literal

from vllm_overlay.common.feature import LayerKind

Advice = Literal["used", "offered", "refused"]
STOCK = "stock"  # In a feature's place, for what vLLM itself gains from a flag.
_PLAIN_CACHES = ("", "bfloat16", "float16", "float32")  # A recurrent layer has none.


class PlanError(ValueError):
    """An error whose message is for the user."""

    def __init__(self, message: str, is_usage: bool = False) -> None:
        super().__init__(message)
        self.is_usage = is_usage


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    gib: float  # What CUDA sees, which is less than what nvidia-smi shows.


@dataclass(frozen=True)
class Query:
    model: str
    flags: list[str]  # Of `vllm serve`.
    context: int = 4096
    offers: bool = True  # Whether to try what is never assumed: a lossy cache, and speculation.
    measured_only: bool = True  # Whether a feature is turned on only where it has gained.


@dataclass(frozen=True)
class LayerReport:
    name: str
    kind: LayerKind
    backend: str
    cache_type: str
    drafts: bool
    query_rows: int  # Of a KV head in a decode step, on one GPU. 0 in a recurrent layer.
    # The features that have a hand in it. Each has None, or why it leaves the layer to stock.
    features: dict[str, str | None]


@dataclass(frozen=True)
class Memory:
    """Bytes on one GPU."""

    weights: int
    buffers: int  # All else that is made at start-up, with RecoverSSM's records and rings.
    activations: int
    graphs: int
    runtime: int  # CUDA's and NCCL's own.
    cache: int
    spare: int  # vLLM's margin, and what the flags leave unused.


@dataclass(frozen=True)
class Capacity:
    tokens: int  # As vLLM logs it: counted in requests of the longest length.
    requests: int  # Of `context` tokens.
    context: int
    blocks: int
    max_model_len: int
    max_num_seqs: int
    is_estimate: bool


@dataclass
class DryRun:
    """What an engine would do with some flags, as far as it would get."""

    layers: list[LayerReport] = field(default_factory=list)  # Empty if the model was not built.
    notes: list[str] = field(default_factory=list)  # What our features log about the config.
    architecture: str = ""
    gpus: int = 1
    replicas: int = 1  # Data-parallel engines, each with a cache of its own.
    weight_format: str = ""
    max_num_seqs: int = 0
    speculative_method: str = ""
    replays: bool = False  # Whether --use-replayssm is on, as upstream's or as ours.
    names_backend: bool = False
    cache_dtype: str = ""
    memory: Memory | None = None  # Of the GPU with the least room.
    capacity: Capacity | None = None
    needed: list[str] = field(default_factory=list)  # Added, since a default would not fit.
    refusal: str | None = None
    lacks_room: bool = False  # Whether that is the cause of the refusal.

    @property
    def is_cache_quantized(self) -> bool:
        return any(layer.cache_type not in _PLAIN_CACHES for layer in self.layers)

    def taken_by(self, feature: str) -> list[LayerReport]:
        return [layer for layer in self.layers if layer.features.get(feature, "") is None]


@dataclass(frozen=True)
class Assessment:
    """One feature, alone on top of stock."""

    feature: str
    title: str
    flags: list[str]
    verdict: Advice
    why: str
    takes: list[LayerReport] = field(default_factory=list)
    leaves: dict[str, list[LayerReport]] = field(default_factory=dict)  # By reason.
    outcome: DryRun | None = None
    stock: DryRun | None = None


@dataclass(frozen=True)
class Line:
    """A `vllm serve` line."""

    title: str
    kept: list[str]  # The user's flags. Those that it overrides are left out.
    added: list[str]
    outcome: DryRun
    stock: DryRun  # With the line's speculation, and with its own gains from the line's flags.
    calibrates: str | None = None  # A calibration file that must be made first.

    @property
    def all_added(self) -> list[str]:
        return self.added + self.outcome.needed

    @property
    def refusal(self) -> str | None:
        return self.outcome.refusal


@dataclass(frozen=True)
class Recommendation:
    query: Query
    card: Card
    stock_flags: list[str]
    stock: DryRun
    assessments: list[Assessment]
    chosen: Line
    offers: list[Line]
