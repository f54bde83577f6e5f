"""Dry runs of a model, each made once, and the search for flags with which the engine starts."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from vllm_overlay.cli.features import features
from vllm_overlay.cli.flags.parsed import Flags
from vllm_overlay.cli.flags.stock import claiming, for_stock, with_upstream_mode, without_backend
from vllm_overlay.cli.plan.results import DryRun, PlanError

BACKEND = "attention_backend"
NO_FLAGS = Flags({})
_OPTIONS = "additional_config"
_MIN_NUM_SEQS = 16


@dataclass(frozen=True)
class Change:
    """Flags to add to some others, and what the engine would do with them all."""

    flags: Flags
    outcome: DryRun
    advice: str = ""
    calibrates: str | None = None  # The file that the flags name, and that must be made first.


class Search:
    def __init__(self, attempt: Callable[[Flags], DryRun]) -> None:
        self._attempt = attempt
        self._outcomes: dict[frozenset[tuple[str, ...]], DryRun] = {}

    def attempt(self, flags: Flags) -> DryRun:
        """The dry run of some flags. Raises if the model cannot be built without a GPU."""
        if (key := frozenset(map(tuple, flags.groups.values()))) not in self._outcomes:
            try:
                self._outcomes[key] = self._with_room(flags)
            except PlanError as error:
                self._outcomes[key] = DryRun(refusal=str(error))
                raise
        return self._outcomes[key]

    def run(self, flags: Flags) -> DryRun:
        """The dry run of some flags. One that cannot be built counts as refused."""
        try:
            return self.attempt(flags)
        except PlanError:
            return self.attempt(flags)

    def _with_room(self, flags: Flags) -> DryRun:
        """Halves --max-num-seqs, where vLLM's default alone keeps the engine from starting."""
        outcome = self._attempt(flags)
        if "max_num_seqs" in flags.groups or not outcome.lacks_room:
            return outcome

        def limited(count: int) -> DryRun:
            words = ["--max-num-seqs", str(count)]
            return replace(self._attempt(flags | Flags.read(words)), needed=words)

        if (smallest := limited(_MIN_NUM_SEQS)).refusal:
            return outcome
        count = outcome.max_num_seqs
        while (count := count // 2) > _MIN_NUM_SEQS:
            if not (outcome := limited(count)).refusal:
                return outcome
        return smallest

    def stock_for(self, flags: Flags) -> Flags:
        """Stock's flags. It keeps one that it shares with us wherever its own mode serves."""
        stock = for_stock(flags)
        for name, feature in features().items():
            if feature in claiming(flags):
                shared = with_upstream_mode(stock, feature)
                if (outcome := self.run(flags)).layers and not outcome.taken_by(name):
                    shared = stock | Flags.read(feature.variants[feature.title])
                stock = shared if self.run(shared).layers else stock
        return stock

    def turn_on(self, name: str, base: Flags, own: Flags) -> Change:
        """Adds a feature's flags, and what else it takes: vLLM's choice of backend, or options."""
        change = Change(own, self.run(base | own))
        if not _serves(base | own, change.outcome) and (reset := without_backend(base)).groups:
            flags = reset | own
            advice = "" if BACKEND in own.groups else "Its line leaves the backend to vLLM."
            change = Change(flags, self.run(base | flags), advice)
        for remedy in (feature := features()[name]).remedies:
            if remedy.refusal in (change.outcome.refusal or ""):
                key = str(feature.options_key)
                own_options = base.settings(_OPTIONS).get(key, {})
                shown, tried = (
                    change.flags | base.with_settings(_OPTIONS, {key: own_options | dict(each)})
                    for each in (remedy.shown, remedy.stand_ins)
                )
                advice, file = f"{change.advice} {remedy.advice}", remedy.shown.get("calibration")
                change = Change(shown, self.run(base | tried), advice.strip(), file)
        if (secret := change.flags.with_secrets()).groups:
            flag = secret.name_of(next(iter(secret.groups)))
            refusal = f"It needs options in {flag}, and yours holds a secret. Add them by hand."
            return Change(own, DryRun(refusal=refusal))
        return change


def _serves(flags: Flags, outcome: DryRun) -> bool:
    """Whether the engine starts, and a backend of ours that is named gets some layer."""
    backend = flags.value(BACKEND).upper()
    owners = (name for name, feature in features().items() if backend in feature.backends)
    return bool(outcome.layers) and all(map(outcome.taken_by, owners))
