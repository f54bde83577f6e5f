"""Which flags to try, and which to recommend. What each would do is the engine's to say."""

import json
from collections.abc import Callable, Collection
from dataclasses import replace

from vllm_overlay.cli.plan.flags import (
    FISH,
    RECOVERSSM,
    has_replayssm,
    stock_flags,
    with_upstreams_ring,
    without,
)
from vllm_overlay.cli.plan.results import (
    Card,
    Finding,
    Kind,
    Layer,
    Line,
    Outcome,
    Plan,
    PlanError,
    Request,
)
from vllm_overlay.cli.words import normalized

# The first that the model has is offered with RecoverSSM.
_SPECULATIONS = [
    ["--speculative-config", json.dumps({"method": method, "num_speculative_tokens": 3})]
    for method in ("mtp", "ngram_gpu")
]
_LOSSY_TYPES = ("dotcache_k8v4", "dotcache_k4v4")


class Adviser:
    def __init__(
        self,
        request: Request,
        with_config_file: Callable[[list[str]], list[str]],
        attempt: Callable[[list[str]], Outcome],
    ) -> None:
        self._request, self._with_config_file, self._attempt = request, with_config_file, attempt
        self._flags = flags = with_config_file(request.flags)
        plain = stock_flags(flags)
        stock = attempt(plain)
        if stock.refusal and not stock.lacks_room:
            raise PlanError(f"vLLM refuses {request.model}: {stock.refusal}")
        self._given = stock if flags == plain else attempt(flags)
        self._outcomes = {tuple(plain): stock, tuple(flags): self._given}
        self._stock_flags = self._stock_for(flags)
        self._stock = self._outcome(self._stock_flags)

    def plan(self, card: Card, built: Collection[str]) -> Plan:
        ways = {
            "recoverssm": self._recoverssm,
            "fish_kvcache": self._fish,
            "dotcache": self._dotcache,
            "scale_refresh": self._scale_refresh,
        }
        findings = [found for name, way in ways.items() if name in built for found in way()]
        chosen = Line("", normalized(self._request.flags), [], self._given)
        # Nothing is added to flags that are refused as they stand.
        for index, found in enumerate(findings if self._given.layers else []):
            if found.verdict == "used" and not self._given.taken_by(found.feature):
                line = self._extended(chosen, found)
                if clash := _clash(chosen, line, found):
                    why = f"Beside the other flags the engine refuses it: {clash}"
                    findings[index] = replace(found, verdict="refused", why=why, takes=[])
                else:
                    chosen = line
        findings = [_within(chosen.outcome, found) for found in findings]
        offers = [self._offer(chosen, found) for found in findings if found.verdict == "offered"]
        offers = [line for line in offers if not line.refusal]
        return Plan(self._request, card, self._stock_flags, self._stock, findings, chosen, offers)

    def _stock_for(self, flags: list[str]) -> list[str]:
        """Stock keeps --use-replayssm wherever upstream's ReplaySSM serves these flags."""
        plain = stock_flags(flags)
        if has_replayssm(plain) or not has_replayssm(flags):
            return plain
        outcome = self._outcome(flags)
        is_stocks_own = outcome.layers and not outcome.taken_by("recoverssm")
        ring = [*plain, *RECOVERSSM] if is_stocks_own else with_upstreams_ring(plain)
        return ring if self._outcome(ring).layers else plain

    def _outcome(self, flags: list[str]) -> Outcome:
        """One set of flags that cannot be planned leaves the others' answers standing."""
        if (key := tuple(flags)) not in self._outcomes:
            try:
                self._outcomes[key] = self._attempt(flags)
            except PlanError as error:
                self._outcomes[key] = Outcome(refusal=str(error))
        return self._outcomes[key]

    def _extended(self, line: Line, found: Finding) -> Line:
        added = line.added + found.flags
        return Line(found.title, line.kept, added, self._outcome(self._flags + added))

    def _offer(self, chosen: Line, found: Finding) -> Line:
        """With the recommended flags if they go together, and else without Fish's.

        A --config file stays one, since it may hold secrets. Its flags can only be overridden.
        """
        for dropped in (found.flags, found.flags + FISH):
            kept = without(chosen.kept, dropped)
            added = without(chosen.added, dropped) + found.flags
            flags = self._with_config_file(kept)
            if without(flags, dropped) != without(flags, found.flags):  # The file names a backend.
                added = [FISH[0], "auto", *added]
            line = Line(found.title, kept, added, outcome := self._outcome(flags + added))
            if not line.refusal and (outcome.taken_by("fish_kvcache") or FISH[1] not in added):
                break
        return line

    def _tried(self, feature: str, title: str, flags: list[str], kind: Kind) -> Finding:
        if feature == "recoverssm":  # Without the switch that stock may have been given.
            alone = without(stock_flags(self._flags), RECOVERSSM) + flags
            stock = self._outcome(self._stock_for(alone))
        else:
            alone, stock = self._stock_flags + flags, self._stock
        # A cache type that the user has named may have options of theirs.
        named = flags == ["--kv-cache-dtype", self._given.cache_dtype]
        outcome = self._given if named else self._outcome(alone)
        takes, leaves = outcome.taken_by(feature), _left_by(feature, outcome, kind)
        found = Finding(feature, title, flags, "used", "", takes, leaves, outcome, stock)
        # Where stock has no room either, it is not the feature that is at fault.
        if outcome.refusal and not (outcome.lacks_room and stock.lacks_room):
            return replace(found, verdict="refused", why=outcome.refusal, takes=[], leaves={})
        if not takes:
            why = f"Takes no {kind} layer: {'; '.join(leaves) or 'the model has none'}."
            return replace(found, verdict="refused", why=why)
        return found

    def _recoverssm(self) -> list[Finding]:
        feature, title = "recoverssm", "RecoverSSM"
        if not any(layer.kind == "recurrent" for layer in self._stock.layers):
            return [Finding(feature, title, RECOVERSSM, "refused", "No layer is recurrent.")]
        if self._stock.speculates:
            return [self._tried(feature, title, RECOVERSSM, "recurrent")]
        if not self._request.offers:
            return []
        for speculation in _SPECULATIONS:
            if self._outcome(stock_flags(self._stock_flags + speculation)).layers:
                break
        found = self._tried(feature, title, RECOVERSSM + speculation, "recurrent")
        why = "It needs speculation, which pays only if enough drafts are accepted."
        return [_as_offer(found, why)]

    def _fish(self) -> list[Finding]:
        found = self._tried("fish_kvcache", "Fish kvcache", FISH, "attention")
        if self._given.taken_by(found.feature):
            return [found]
        names = {layer.name for layer in found.takes}
        backends = {layer.backend for layer in self._stock.layers if layer.name in names}
        if self._given.names_backend:
            return [_as_offer(found, "Your flags name another attention backend.")]
        if any("FLASHINFER" in backend for backend in backends):
            why = "Here stock takes FlashInfer, which it was not measured against."
            return [_as_offer(found, why)]
        return [found]

    def _dotcache(self) -> list[Finding]:
        findings = []
        for dtype in _LOSSY_TYPES:
            title = f"DotCache {dtype.removeprefix('dotcache_')}"
            if dtype == self._given.cache_dtype or self._request.offers:
                found = self._tried("dotcache", title, ["--kv-cache-dtype", dtype], "attention")
                asked = dtype == self._given.cache_dtype
                findings.append(found if asked else _as_offer(found, "It is lossy."))
        return findings

    def _scale_refresh(self) -> list[Finding]:
        found = Finding("scale_refresh", "Scale refresh", [], "used", "It acts at a weight update.")
        if takes := self._given.taken_by(found.feature):
            return [replace(found, takes=takes)]
        return [replace(found, verdict="refused", why="No layer's cache has a scale.")]


def _left_by(feature: str, outcome: Outcome, kind: Kind) -> dict[str, list[Layer]]:
    left: dict[str, list[Layer]] = {}
    for layer in outcome.layers:
        reason = layer.features.get(feature, f"vLLM serves them with {layer.backend}")
        if layer.kind == kind and reason is not None:
            left.setdefault(reason, []).append(layer)
    return left


def _within(chosen: Outcome, found: Finding) -> Finding:
    """In the line to paste, another feature may have some of the layers that it takes alone."""
    if found.verdict != "used" or not found.flags or not (takes := chosen.taken_by(found.feature)):
        return found
    return replace(found, takes=takes, leaves=_left_by(found.feature, chosen, takes[0].kind))


def _as_offer(found: Finding, why: str) -> Finding:
    return found if found.verdict == "refused" else replace(found, verdict="offered", why=why)


def _clash(before: Line, after: Line, found: Finding) -> str | None:
    if after.refusal and not (before.outcome.lacks_room and after.outcome.lacks_room):
        return after.refusal
    return None if after.outcome.taken_by(found.feature) else "no layer is left for it."
