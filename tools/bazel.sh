#!/usr/bin/env bash
# Runs the Bazel of .bazelversion, after installing it from conda-forge into .tools.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
prefix=$("$root/tools/conda-tool.sh" bazel "$(cat "$root/.bazelversion")")

# Not the package's `bazel` wrapper, which splits arguments at spaces. Only the helpers that the
# package ships unpacked can find their libraries; those inside the binary cannot.
helpers=("$prefix"/share/bazel/install/*)
JAVA_HOME=$prefix/lib/jvm exec "$prefix/bin/bazel-real" --install_base="${helpers[0]}" "$@"
