#!/usr/bin/env bash
# After editing notebooks: clears their outputs, formats and cleans them, and exports dscd/.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

setup dev
cd "$root"
{ grep -rl --null --include='*.ipynb' '"output_type":' nbs || true; } |
  xargs -0 -r jupyter nbconvert --clear-output --inplace --log-level=WARN
ruff format --quiet .
nbdev-clean
nbdev-export
