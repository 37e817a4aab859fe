# Installs tools that are missing: Debian's packages on the system, and the rest below target/.
# Source this from the project's root.

tools=$PWD/target/tools
export PATH=$tools/python/bin:$tools/deny/bin:$PATH
export PYTHONDONTWRITEBYTECODE=1 RUFF_CACHE_DIR=$tools/ruff MYPY_CACHE_DIR=$tools/mypy

apt_get() {
  local sudo=
  [ "$(id -u)" = 0 ] || sudo=sudo
  $sudo env DEBIAN_FRONTEND=noninteractive apt-get -y -qq "$@" >/dev/null
}

need_debian() {
  dpkg -s "$@" >/dev/null 2>&1 && return
  apt_get update
  apt_get install --no-install-recommends "$@"
}

# Debian's Prometheus and promtool, only unpacked, since installing them starts a service.
need_prometheus() {
  export PATH=$tools/prometheus/usr/bin:$PATH
  [ -x "$tools/prometheus/usr/bin/promtool" ] && return
  apt_get update
  mkdir -p "$tools/prometheus"
  (cd "$tools/prometheus" && apt-get download -qq prometheus && dpkg -x prometheus_*.deb . && rm prometheus_*.deb)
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

# Node 22, the npm packages, the 1.x Python client, and the example server of the 2.x source package.
need_mcp_peers() {
  export PEERS=$tools/peers PATH=$tools/node/bin:$PATH
  if [ "$(node -p 'parseInt(process.versions.node)' 2>/dev/null || echo 0)" -lt 22 ]; then
    need_conda node node nodejs=22
    hash -r
  fi
  mkdir -p "$PEERS"
  cp tests/interop/package.json tests/interop/clients/client.js "$PEERS"
  npm install --prefix "$PEERS" --ignore-scripts --no-audit --no-fund --loglevel error
  [ -x "$PEERS/python1/bin/pip" ] || python3 -m venv "$PEERS/python1"
  "$PEERS/python1/bin/pip" install -q mcp==1.30.0
  if [ ! -d "$PEERS/mcp-2.4.1" ]; then
    pip download -q --no-deps --no-binary mcp -d "$PEERS" mcp==2.4.1
    tar xzf "$PEERS/mcp-2.4.1.tar.gz" -C "$PEERS" --wildcards '*/everything-server/*'
  fi
}

# need_conda FOLDER PROGRAM PACKAGE...
need_conda() {
  [ -x "$tools/$1/bin/$2" ] && return
  command -v micromamba >/dev/null || { echo "install micromamba" >&2; return 1; }
  micromamba create -y -q -p "$tools/$1" -c conda-forge "${@:3}"
}

need_kubernetes() {
  export KUBERNETES=$tools/kubernetes/bin PATH=$PATH:$tools/helm/bin
  need_conda kubernetes kube-apiserver kubernetes-server=1.34 etcd
  need_conda helm helm kubernetes-helm
}

need_fleet() {
  export FLEET=$tools/fleet/bin
  need_conda fleet postgres postgresql=18 pgvector redis-server minio-server vault
}

# Chroma, the stores' clients, Playwright and the SDK's frameworks. LangGraph's server pins what they
# need otherwise, so it lives apart. Call it after need_python and need_mcp_peers.
need_python_peers() {
  "$tools/python/bin/pip" install -q -r tests/interop/requirements.txt \
    -r tests/interop/requirements-stores.txt -r tests/interop/requirements-console.txt -r tests/interop/requirements-sdk.txt
  [ -x "$PEERS/langgraph/bin/pip" ] || python3 -m venv "$PEERS/langgraph"
  "$PEERS/langgraph/bin/pip" install -q 'langgraph-cli[inmem]==0.4.40' langgraph-api==0.16.7 langgraph-runtime-inmem==0.36.7
}

need_interop() {
  need_debian chromium golang-go golang-golang-x-mod-dev openssl strace util-linux
  need_prometheus
  need_python
  need_mcp_peers
  need_python_peers
  need_kubernetes
  need_fleet
}

need_faults() {
  need_debian faketime gcc libc6-dev nginx-light strace util-linux wrk
  need_python
}
