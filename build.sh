#!/usr/bin/env bash
# Builds the custom vLLM wheel, its source or a container image. See ./build.sh --help.
set -euo pipefail
exec "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/scripts/graft" build "$@"
