#!/usr/bin/env bash
# Every check. `--quick` leaves out the tests that load real models; other arguments go to pytest.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

setup dev
cd "$root"
if [ "${1:-}" = --quick ]; then
  shift
  set -- -m "not slow" "$@"
fi
ruff check .
ruff format --check .
mypy
MPLBACKEND=agg OMP_NUM_THREADS=1 nbdev-test --n-workers 2
pytest "$@"
