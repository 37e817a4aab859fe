# Installs tools that are missing: Debian's packages on the system, and the rest below target/.
# Source this from the project's root.

tools=$PWD/target/tools
export PATH=$tools/python/bin:$tools/deny/bin:$PATH
export PYTHONDONTWRITEBYTECODE=1 RUFF_CACHE_DIR=$tools/ruff MYPY_CACHE_DIR=$tools/mypy

need_debian() {
  dpkg -s "$@" >/dev/null 2>&1 && return
  local sudo=
  [ "$(id -u)" = 0 ] || sudo=sudo
  $sudo apt-get update -qq
  $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

need_python() {
  [ -x "$tools/python/bin/pip" ] || python3 -m venv "$tools/python"
  "$tools/python/bin/pip" install -q -r tests/interop/requirements.txt
}

need_cargo_deny() {
  command -v cargo-deny >/dev/null && return
  if command -v micromamba >/dev/null; then
    micromamba create -y -q -p "$tools/deny" -c conda-forge cargo-deny
  else
    cargo install --locked --root "$tools/deny" cargo-deny
  fi
}
