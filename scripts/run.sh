#!/usr/bin/env bash
# `dscd ARGS` in the caller's folder, after any set-up. Without arguments, checks the bundled example.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

case "${1:-} ${*:2} " in
  pipeline\ *) setup train ;;
  data\ *repliqa* | data\ *xnli*) setup notebooks ;;
  evaluate\ * | *\ --engine[\ =]llm\ *) setup llm ;;
  *\ --engine[\ =]features\ *) setup features ;;
  *) setup "" ;;
esac
if [ $# -eq 0 ]; then
  cd "$root"
  set -- check --exit-zero examples/travel-policy.md
fi
exec dscd "$@"
