"""What a build says about itself, for `vllm-graft info`."""

import json

from graft_tool.files import decode
from graft_tool.releases.pins import Version
from graft_tool.series.contents import Contents

MANIFEST = "vllm_overlay/manifest.json"


def manifest(version: Version, contents: Contents, full_version: str | None = None) -> bytes:
    """Nothing of the machine or the time goes in: the same input gives the same wheel."""
    document = {
        "version": full_version or version.with_digest(contents.digest),
        "upstream": version.upstream,
        "digest": contents.digest,
        "features": contents.features,
        "patches": [
            {
                "name": patch.name,
                "subject": _printable(patch.description.partition("\n")[0]),
                "status": patch.status,
            }
            for patch in contents.patches
        ],
    }
    return json.dumps(document, indent=1).encode() + b"\n"


def _printable(text: str) -> str:
    """A byte that is no UTF-8 is shown by its escape."""
    return decode(text.encode("utf-8", "backslashreplace"), "utf-8")
