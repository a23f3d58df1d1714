#!/usr/bin/env bash
# Shared by the other scripts: `setup EXTRA` makes .venv and installs dscd into it, once.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

install() {
  echo "dscd: installing ${1:-the base package} into .venv (a few minutes, the first time only)"
  [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv" || return
  (cd "$root" && DS_BUILD_OPS=0 "$venv/bin/python" -m pip install --quiet --constraint scripts/constraints.txt \
    --editable ".${1:+[$1]}")
}

setup() {
  local stamp=$venv/.installed-${1:-base} wanted
  wanted="$root $(cat "$root/pyproject.toml" "$root/scripts/constraints.txt" | cksum)"
  if [ ! -f "$stamp" ] || [ "$(cat "$stamp")" != "$wanted" ]; then
    # Standard input and output belong to dscd, and exit code 1 would mean "found a contradiction".
    install "$1" </dev/null >&2 || { echo "dscd: error: set-up failed; it needs Python 3.11 or newer" >&2; exit 2; }
    echo "$wanted" | tee "$venv/.installed-base" >"$stamp"
  fi
  export PATH=$venv/bin:$PATH
}
