#!/usr/bin/env bash
# Installs a package of conda-forge into .tools, once, and prints the directory that it is in.
# Usage: conda-tool.sh NAME VERSION
set -euo pipefail

prefix=$(cd "$(dirname "$0")/.." && pwd)/.tools/$1-$2

if [ ! -x "$prefix/bin/$1" ]; then
  conda=$(type -P micromamba || type -P mamba || type -P conda) || {
    echo "Installing $1 needs micromamba, mamba or conda. Install one of them." >&2
    exit 1
  }
  "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    "$1=$2" >&2
fi
echo "$prefix"
