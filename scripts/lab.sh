#!/usr/bin/env bash
# Opens the notebooks in JupyterLab, with the project's own kernel. Arguments go to `jupyter lab`.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

setup train
cd "$root"
exec jupyter lab nbs/index.ipynb --ServerApp.root_dir=. "$@"
