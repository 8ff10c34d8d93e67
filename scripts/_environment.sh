# Sourced by the entry points. Sets $root and $python, and builds .venv if it is missing or stale.
#
#   COOKBOOK_PYTHON   use this interpreter as it is, and install nothing
#   PYTHON            build .venv from this interpreter instead of python3
#
# A script that sets $variant first, to -xla say, gets .venv-xla from requirements-xla.txt.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv${variant:-}
requirements=$root/requirements${variant:-}.txt

build_environment() {
  local base=${PYTHON:-python3} stamp=$venv/.built-from wanted
  # A virtual environment does not survive a move, so its place is part of the stamp.
  wanted="$(cat "$requirements" "$root/pyproject.toml" | cksum) $root"
  is_current() { [ -x "$python" ] && [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ]; }
  is_current && return

  if ! "$base" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "Error: Python 3.11 or newer is needed, and $base is not that. Set PYTHON to one." >&2
    exit 2
  fi
  # The lock belongs to the open file, so it lasts until this shell closes it or dies.
  exec 9>"$venv.lock"
  "$base" -c 'import fcntl; fcntl.flock(9, fcntl.LOCK_EX)'
  if ! is_current; then
    echo "Installing the pinned packages into ${venv##*/}. With torch, that is several GB." >&2
    if ! { [ -x "$python" ] && head -n 3 "$venv/bin/pip" | grep -qF "$venv"; }; then
      "$base" -m venv --clear "$venv"
    fi
    "$python" -m pip install --quiet -r "$requirements" >&2
    "$python" -m pip install --quiet --no-deps --editable "$root" >&2
    echo "$wanted" >"$stamp"
  fi
  exec 9>&-
}

if [ -n "${COOKBOOK_PYTHON:-}" ]; then
  python=$("$COOKBOOK_PYTHON" -c 'import sys; print(sys.executable)')
else
  python=$venv/bin/python
  build_environment
fi
PATH=$(dirname "$python"):$PATH
