#!/usr/bin/env bash
# Runs the Bazel of .bazelversion, after installing it from conda-forge into .bazel-env.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
prefix=$root/.bazel-env/$(cat "$root/.bazelversion")

if [ ! -x "$prefix/bin/bazel-real" ]; then
  conda=$(type -P micromamba || type -P mamba || type -P conda) || {
    echo "Installing Bazel needs micromamba, mamba or conda. Install one, or Bazel itself." >&2
    exit 1
  }
  "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    "bazel=${prefix##*/}" >&2
fi

# Not the package's `bazel` wrapper, which splits arguments at spaces. Only the helpers that the
# package ships unpacked can find their libraries; those inside the binary cannot.
helpers=("$prefix"/share/bazel/install/*)
JAVA_HOME=$prefix/lib/jvm exec "$prefix/bin/bazel-real" --install_base="${helpers[0]}" "$@"
