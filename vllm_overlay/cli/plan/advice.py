"""Which flags to try, and which to recommend. What each would do is the engine's to say."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from vllm_overlay.cli.features import features
from vllm_overlay.cli.flags.parsed import Flags
from vllm_overlay.cli.flags.stock import claiming, for_stock, with_upstream_mode
from vllm_overlay.cli.flags.words import CONFIG, normalized, options
from vllm_overlay.cli.plan.results import (
    Assessment,
    Card,
    DryRun,
    LayerReport,
    Line,
    PlanError,
    Query,
    Recommendation,
)
from vllm_overlay.common.feature import Feature, LayerKind

# The first that the model has is offered with a feature that needs speculation.
_SPECULATIONS = [
    ["--speculative-config", json.dumps({"method": method, "num_speculative_tokens": 3})]
    for method in ("mtp", "ngram_gpu")
]
_BACKEND = "attention_backend"


class Adviser:
    def __init__(self, query: Query, attempt: Callable[[Flags], DryRun]) -> None:
        self._query, self._attempt = query, attempt
        self._flags = flags = Flags.read(query.flags)
        stock = attempt(plain := for_stock(flags))
        if stock.refusal and not stock.lacks_room:
            raise PlanError(f"vLLM refuses {query.model}: {stock.refusal}")
        self._given = stock if flags == plain else attempt(flags)
        self._outcomes = {tuple(plain.words()): stock, tuple(flags.words()): self._given}
        self._stock_flags = self._stock_for(flags)
        self._stock = self._outcome(self._stock_flags)

    def recommend(self, card: Card) -> Recommendation:
        assessments = [found for item in features().items() for found in self._assess(*item)]
        chosen = Line("", normalized(self._query.flags), [], self._given)
        # Nothing is added to flags that are refused as they stand.
        for index, found in enumerate(assessments if self._given.layers else []):
            if found.verdict == "used" and not self._given.taken_by(found.feature):
                added = chosen.added + found.flags
                outcome = self._outcome(self._flags | Flags.read(added))
                if clash := _clash(chosen, line := Line("", chosen.kept, added, outcome), found):
                    why = f"Beside the other flags the engine refuses it: {clash}"
                    assessments[index] = replace(found, verdict="refused", why=why, takes=[])
                else:
                    chosen = line
        assessments = [_within(chosen.outcome, found) for found in assessments]
        offers = (self._offer(chosen, found) for found in assessments if found.verdict == "offered")
        return Recommendation(
            self._query, card, self._stock_flags.words(), self._stock, assessments, chosen,
            [line for line in offers if not line.refusal],
        )  # fmt: skip

    def _stock_for(self, flags: Flags) -> Flags:
        """Stock's flags. It keeps one that it shares with us wherever its own mode serves."""
        stock, outcome = for_stock(flags), self._outcome(flags)
        for name, feature in features().items():
            if feature in claiming(flags):
                shared = with_upstream_mode(stock, feature)
                if outcome.layers and not outcome.taken_by(name):  # It needs no switch.
                    shared = stock | Flags.read(feature.variants[feature.title])
                stock = shared if self._outcome(shared).layers else stock
        return stock

    def _outcome(self, flags: Flags) -> DryRun:
        """The dry run of some flags. One that cannot be planned leaves the others standing."""
        if (key := tuple(flags.words())) not in self._outcomes:
            try:
                self._outcomes[key] = self._attempt(flags)
            except PlanError as error:
                self._outcomes[key] = DryRun(refusal=str(error))
        return self._outcomes[key]

    def _offer(self, chosen: Line, found: Assessment) -> Line:
        """An offered line: with the recommended flags if they go together, or else no backend.

        A --config file stays one, since it may hold secrets. Its flags can only be overridden.
        """
        own = Flags.read(found.flags).groups.keys()
        for dropped in (own, {*own, _BACKEND}):
            kept = _without(chosen.kept, dropped)
            added = _without(chosen.added, dropped) + found.flags
            if _BACKEND in dropped and _BACKEND in Flags.read(kept).groups.keys() - own:
                added = ["--attention-backend", "auto", *added]
            outcome = self._outcome(flags := Flags.read(kept) | Flags.read(added))
            owners = [n for n, f in features().items() if flags.value(_BACKEND) in f.backends]
            if not outcome.refusal and all(map(outcome.taken_by, owners)):
                break
        return Line(found.title, kept, added, outcome)

    def _assess(self, name: str, feature: Feature) -> Iterator[Assessment]:
        if not feature.variants:
            found = Assessment(name, feature.title, [], "used", "It acts at a weight update.")
            refused = replace(found, verdict="refused", why="No layer's cache has a scale.")
            yield replace(found, takes=takes) if (takes := self._given.taken_by(name)) else refused
        for title, words in feature.variants.items():
            if not any(layer.kind == feature.layer_kind for layer in self._stock.layers):
                why = f"No layer is {feature.layer_kind}."
                yield Assessment(name, title, [*words], "refused", why)
            elif feature.upstream_switch and not self._stock.speculates:
                if self._query.offers:
                    why = "It needs speculation, which pays only if enough drafts are accepted."
                    yield _as_offer(self._tried(name, title, [*words, *self._speculation()]), why)
            elif feature.cache_types and self._given.cache_dtype not in words:
                if self._query.offers:
                    yield _as_offer(self._tried(name, title, [*words]), "It is lossy.")
            else:
                yield self._beside_other_backends(self._tried(name, title, [*words]))

    def _speculation(self) -> list[str]:
        for words in _SPECULATIONS:
            if self._outcome(for_stock(self._stock_flags | Flags.read(words))).layers:
                break
        return words

    def _beside_other_backends(self, found: Assessment) -> Assessment:
        if self._given.taken_by(found.feature) or _BACKEND not in Flags.read(found.flags).groups:
            return found
        names = {layer.name for layer in found.takes}
        if self._given.names_backend:
            return _as_offer(found, "Your flags name another attention backend.")
        if any("FLASHINFER" in each.backend for each in self._stock.layers if each.name in names):
            why = "Here stock takes FlashInfer, which it was not measured against."
            return _as_offer(found, why)
        return found

    def _tried(self, name: str, title: str, words: list[str]) -> Assessment:
        feature, own = features()[name], Flags.read(words)
        alone, stock, kind = self._stock_flags | own, self._stock, feature.layer_kind
        if feature.upstream_switch:  # Without the switch that stock may have been given.
            stock = self._outcome(self._stock_for(alone := for_stock(self._flags) | own))
        # A cache type that the user has named may have options of theirs.
        outcome = self._given if self._given.cache_dtype in words else self._outcome(alone)
        takes, leaves = outcome.taken_by(name), _left_by(name, outcome, kind)
        found = Assessment(name, title, words, "used", "", takes, leaves, outcome, stock)
        # Where stock has no room either, it is not the feature that is at fault.
        if outcome.refusal and not (outcome.lacks_room and stock.lacks_room):
            return replace(found, verdict="refused", why=outcome.refusal, takes=[], leaves={})
        if not takes:
            why = f"Takes no {kind} layer: {'; '.join(leaves) or 'the model has none'}."
            return replace(found, verdict="refused", why=why)
        return found


def _without(words: Sequence[str], names: Collection[str]) -> list[str]:
    """The words as the user spelt them, less the flags of these names."""
    return [
        word
        for group in options(words)
        if group[0] == CONFIG or Flags.read(group).groups.keys().isdisjoint(names)
        for word in group
    ]


def _left_by(feature: str, outcome: DryRun, kind: LayerKind) -> dict[str, list[LayerReport]]:
    left: dict[str, list[LayerReport]] = {}
    for layer in outcome.layers:
        reason = layer.features.get(feature, f"vLLM serves them with {layer.backend}")
        if layer.kind == kind and reason is not None:
            left.setdefault(reason, []).append(layer)
    return left


def _within(chosen: DryRun, found: Assessment) -> Assessment:
    """The feature's layers in the line to paste, where another may have some of them."""
    if found.verdict != "used" or not found.flags or not (takes := chosen.taken_by(found.feature)):
        return found
    return replace(found, takes=takes, leaves=_left_by(found.feature, chosen, takes[0].kind))


def _as_offer(found: Assessment, why: str) -> Assessment:
    return found if found.verdict == "refused" else replace(found, verdict="offered", why=why)


def _clash(before: Line, after: Line, found: Assessment) -> str | None:
    if after.refusal and not (before.outcome.lacks_room and after.outcome.lacks_room):
        return after.refusal
    return None if after.outcome.taken_by(found.feature) else "no layer is left for it."
