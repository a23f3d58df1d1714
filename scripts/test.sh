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
flags=features
if ! python -c "from dscd.reading.download import ARCHIVES, installed; list(map(installed, ARCHIVES))" 2>/dev/null; then
  flags=
fi
MPLBACKEND=agg OMP_NUM_THREADS=1 nbdev-test --n-workers 2 --flags "$flags"
pytest "$@"
if [ -z "$flags" ]; then
  echo "Skipped: the examples and tests of the features engine. They need: dscd data get parser; dscd data get wordnet"
fi
