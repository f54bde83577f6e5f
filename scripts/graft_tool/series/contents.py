"""What Graft adds to upstream, and how that divides into features."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from graft_tool.errors import GraftError
from graft_tool.files import digest_of
from graft_tool.series.patch import Patch

HOST_COPY_TABLE = "vllm_overlay/scale_refresh/host_copies.toml"
# Our code that uses vLLM and does not ship.
TEST_FOLDERS = ("tests", "harness", "benchmarks", "examples")
# The overlay's top level, and its folders that are no features.
_SHARED = ("", "common", "cli")
# The folders of patches/ that hold Graft's own patches. All others are the user's.
GRAFT_FOLDERS = ("common", "dotcache", "fish_kvcache", "recoverssm", "scale_refresh")


@dataclass(frozen=True)
class Contents:
    """A feature is a folder of the overlay, with the patches in the folder of the same name."""

    patches: Sequence[Patch]
    overlay: Mapping[str, bytes]  # By path from the root: vllm_overlay/...

    @property
    def features(self) -> list[str]:
        return sorted({_overlay_folder(path) for path in self.overlay} - {*_SHARED})

    @property
    def digest(self) -> str:
        patches = ((str(patch), patch.text) for patch in self.patches)
        return digest_of([*patches, *self.overlay.items()])

    def only(self, features: Collection[str]) -> "Contents":
        """Without the other features. Shared modules and a user's own patches stay."""
        if unknown := sorted(set(features) - set(self.features)):
            raise GraftError(
                f"--only names {', '.join(unknown)}, but the features are: "
                f"{', '.join(self.features) or 'none'}. Patches in other folders always apply."
            )
        others = set(self.features) - set(features)
        return Contents(
            [patch for patch in self.patches if patch.folder not in others],
            {
                path: data
                for path, data in self.overlay.items()
                if _overlay_folder(path) not in others
            },
        )

    def beneath(self, features: Collection[str]) -> list[Patch]:
        """The shared patches, and the user's, that these features' patches may build on."""
        own = [number for number, patch in enumerate(self.patches) if patch.folder in features]
        earlier = self.patches[: max(own, default=0)]
        return [patch for patch in earlier if patch.folder not in self.features]


def _overlay_folder(path: str) -> str:
    parts = path.split("/")
    return parts[1] if len(parts) > 2 else ""
