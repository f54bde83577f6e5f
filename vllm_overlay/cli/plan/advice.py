"""Which flags to try, and which to recommend. What each would do is the engine's to say."""

from collections.abc import Iterator
from dataclasses import replace

from vllm_overlay.cli.features import features
from vllm_overlay.cli.flags.parsed import Flags
from vllm_overlay.cli.flags.stock import for_stock
from vllm_overlay.cli.flags.words import CONFIG, normalized, options
from vllm_overlay.cli.plan.results import (
    STOCK,
    Assessment,
    Card,
    DryRun,
    LayerReport,
    Line,
    PlanError,
    Query,
    Recommendation,
)
from vllm_overlay.cli.plan.search import BACKEND, NO_FLAGS, Change, Search
from vllm_overlay.common.feature import Feature, LayerKind, Measured

_LOSSY = "It is lossy."
# A line's stock has the line's other flags: its speculation, and a flag that we share with it.
_NOT_FOR_STOCK = (BACKEND, "attention_config", "kv_cache_dtype", "additional_config")


class Adviser:
    def __init__(self, query: Query, card: Card, search: Search) -> None:
        self._query, self._card, self._search = query, card, search
        self._flags = Flags.read(query.flags)
        stock = search.attempt(for_stock(self._flags))
        if stock.refusal and not stock.lacks_room:
            raise PlanError(f"vLLM refuses {query.model}: {stock.refusal}")
        self._given = search.attempt(self._flags)
        self._stock_flags = search.stock_for(self._flags)
        self._stock = search.run(self._stock_flags)

    def recommend(self) -> Recommendation:
        assessments = [found for item in features().items() for found in self._assess(*item)]
        added = NO_FLAGS
        # Nothing is added to flags that are refused as they stand.
        for index, found in enumerate(assessments if self._given.layers else []):
            if found.verdict == "used" and not self._given.taken_by(found.feature):
                more = added | Flags.read(found.flags)
                before, after = (self._search.run(self._flags | each) for each in (added, more))
                if clash := _clash(before, after, found):
                    why = f"Beside the other flags the engine refuses it: {clash}"
                    assessments[index] = replace(found, verdict="refused", why=why, takes=[])
                else:
                    added = more
        for found in self._stock_gains(added):
            assessments.append(found)
            added |= Flags.read(found.flags) if found.verdict == "used" else NO_FLAGS
        chosen = self._line("", Change(added, self._search.run(self._flags | added)))
        offers = []
        for index, found in enumerate(assessments if self._query.offers else []):
            if found.verdict == "offered" and (line := self._offer(added, found)).refusal:
                assessments[index] = replace(found, why=f"{found.why} No line: {line.refusal}")
            elif found.verdict == "offered":
                offers.append(line)
        return Recommendation(
            self._query, self._card, self._stock_flags.words(), self._stock,
            [_within(chosen.outcome, found) for found in assessments], chosen, offers,
        )  # fmt: skip

    def _assess(self, name: str, feature: Feature) -> Iterator[Assessment]:
        if not feature.variants:
            found = Assessment(name, feature.title, [], "used", "It acts at a weight update.")
            refused = replace(found, verdict="refused", why="No layer's cache has a scale.")
            yield replace(found, takes=takes) if (takes := self._given.taken_by(name)) else refused
        for title, words in feature.variants.items():
            is_named = self._given.cache_dtype in words
            if not any(layer.kind == feature.layer_kind for layer in self._stock.layers):
                why = f"No layer is {feature.layer_kind}."
                yield Assessment(name, title, [*words], "refused", why)
            elif not feature.cache_types:
                found = self._tried(name, title, [*words])
                doubt = None if self._given.taken_by(name) else self._why_not_on(feature, found)
                yield _as_offer(found, doubt) if doubt else found
            elif is_named or self._query.offers:
                found = self._tried(name, title, [*words])
                yield found if is_named and self._given.taken_by(name) else _if_more_fits(found)

    def _tried(self, name: str, title: str, words: list[str]) -> Assessment:
        """Assesses a variant alone on top of stock."""
        feature, own = features()[name], Flags.read(words)
        base, stock, kind = self._stock_flags, self._stock, feature.layer_kind
        if feature.upstream_switch:  # Without the switch that stock may have been given.
            base = for_stock(self._flags)
            stock = self._best_stock(base, own)
        change = Change(own, self._given)  # A cache type that the user names may have options.
        if self._given.cache_dtype not in words or not self._given.taken_by(name):
            change = self._search.turn_on(name, base, own)
        outcome = change.outcome
        takes, leaves = outcome.taken_by(name), _left_by(name, outcome, kind)
        found = Assessment(name, title, words, "used", change.advice, takes, leaves, outcome, stock)
        # Where stock has no room either, it is not the feature that is at fault.
        if outcome.refusal and not (outcome.lacks_room and stock.lacks_room):
            return replace(found, verdict="refused", why=outcome.refusal, takes=[], leaves={})
        if not takes:
            why = f"Takes no {kind} layer: {'; '.join(leaves) or 'the model has none'}."
            return replace(found, verdict="refused", why=why)
        return found

    def _why_not_on(self, feature: Feature, found: Assessment) -> str | None:
        if self._given.names_backend and BACKEND in Flags.read(found.flags).groups:
            return "Your flags name another attention backend."
        if feature.upstream_switch and Flags.read(found.flags).groups.keys() & self._flags.groups:
            return "Your flags turn it off."
        if not self._query.measured_only:
            return None
        if not feature.measured:
            return "Its gain has not been measured."
        names = {layer.name for layer in found.takes}
        layers = [layer for layer in self._stock.layers if layer.name in names]
        backends = {layer.backend for layer in layers}
        nearest = min(feature.measured, key=lambda each: backends.isdisjoint(each.stock_backends))
        where = _unmeasured(nearest, self._card, self._stock, layers)
        return where and f"Its gain has not been measured {where}."

    def _stock_gains(self, added: Flags) -> Iterator[Assessment]:
        """What stock itself gains from a flag that the user has not given."""
        flags, tried = self._flags | added, []
        for feature in features().values():
            if feature.upstream_switch and self._stock.speculative_method:
                own = Flags.read(feature.variants[feature.title])
                if own.groups.keys().isdisjoint(flags.groups):
                    mode = self._search.stock_for(flags | own).changed_from(for_stock(flags))
                    tried.append((feature.upstream_title, mode, "used", "More requests fit."))
        if self._query.offers and not self._given.is_cache_quantized:
            tried.append(("FP8 cache", Flags.read(["--kv-cache-dtype", "fp8"]), "offered", _LOSSY))
        if self._query.offers and self._given.lacks_room and "max_model_len" not in flags.groups:
            why = "It limits a request to what fits."
            tried.append(("Shorter limit", Flags.read(["--max-model-len", "auto"]), "offered", why))
        for title, own, verdict, why in tried:
            before, after = self._search.run(flags), self._search.run(flags | own)
            if _requests(after) > _requests(before) and not own.with_secrets().groups:
                found = Assessment(STOCK, title, own.words(), "used", f"It is vLLM's own. {why}")
                found = replace(found, outcome=after, stock=before)
                yield found if verdict == "used" else _as_offer(found, "")

    def _offer(self, chosen: Flags, found: Assessment) -> Line:
        """An offered line: with the recommended flags if they go together, or else no backend."""
        own = Flags.read(found.flags)
        for kept in (chosen, chosen.without([BACKEND])):
            if found.feature == STOCK:
                change = Change(own, self._search.run(self._flags | kept | own))
            else:
                if features()[found.feature].upstream_switch:  # Stock's mode may be recommended.
                    kept = kept.without(["additional_config"])
                change = self._search.turn_on(found.feature, self._flags | kept, own)
            if not change.outcome.refusal:
                break
        flags = kept | change.flags
        if flags.value(BACKEND) == "auto" and BACKEND not in self._flags.groups:
            flags = flags.without([BACKEND])  # It only undid the recommended one.
        return self._line(found.title, replace(change, flags=flags))

    def _line(self, title: str, change: Change) -> Line:
        """The user's words, less those that are overridden. A --config file stays one."""
        kept = [
            word
            for group in options(normalized(self._query.flags))
            if group[0] == CONFIG or Flags.read(group).groups.keys().isdisjoint(change.flags.groups)
            for word in group
        ]
        shared = change.flags.without([*_NOT_FOR_STOCK, "max_model_len"])
        stock = self._best_stock(self._flags, shared)
        return Line(title, kept, change.flags.words(), change.outcome, stock, change.calibrates)

    def _best_stock(self, flags: Flags, added: Flags) -> DryRun:
        """Stock with these flags added. It takes upstream's mode only if more requests then fit."""
        choices = (self._search.stock_for(flags | each) for each in (for_stock(added), added))
        return max(map(self._search.run, choices), key=_requests)


def _unmeasured(
    measured: Measured, card: Card, stock: DryRun, layers: list[LayerReport]
) -> str | None:
    """How this server differs from those that have gained."""
    if measured.cards and not any(name in card.name for name in measured.cards):
        return "on this card"
    for form, known, here in (
        ("against {}", measured.stock_backends, {layer.backend for layer in layers}),
        ("on a {} cache", measured.cache_types, {layer.cache_type for layer in layers}),
        ("with {} drafts", measured.speculative_methods, {stock.speculative_method or "no"}),
    ):
        if known and (others := here - {*known}):
            return form.format(min(others))
    rows = max((layer.query_rows for layer in layers), default=0)
    if measured.max_query_rows and rows > measured.max_query_rows:
        return f"with {rows} query rows a KV head"
    return None


def _requests(outcome: DryRun) -> int:
    return outcome.capacity.requests if outcome.capacity else 0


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
    if found.verdict == "refused":
        return found
    return replace(found, verdict="offered", why=f"{why} {found.why}".strip())


def _if_more_fits(found: Assessment) -> Assessment:
    """Offers a lossy cache, unless it holds no more than the user's."""
    ours, stock = (each and each.capacity for each in (found.outcome, found.stock))
    if found.takes and ours and stock and ours.tokens <= stock.tokens:
        why = f"It holds only {ours.tokens / stock.tokens:.2f}x the tokens of your cache."
        return replace(found, verdict="refused", why=why)
    return _as_offer(found, _LOSSY)


def _clash(before: DryRun, after: DryRun, found: Assessment) -> str | None:
    if after.refusal and not (before.lacks_room and after.lacks_room):
        return after.refusal
    return None if after.taken_by(found.feature) else "no layer is left for it."
