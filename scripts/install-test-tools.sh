#!/bin/sh
# Puts the programs that tests/ops runs into a user cache: prometheus, promtool, docker-compose and kustomize.
# Needs no root and starts no service. A program already on PATH is used as it is.
# A program that cannot be had fails the script when CI=true; otherwise the tests that need it are skipped.
set -eu

tools=${XDG_CACHE_HOME:-$HOME/.cache}/milena/tools
mkdir -p "$tools/bin"
PATH=$tools/bin:$PATH

have() { command -v "$1" >/dev/null 2>&1; }

# Unpacked, not installed: Debian's package would start Prometheus as a system service.
prometheus_from_apt() (
    have apt-get || return 1
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    cd "$scratch" && mkdir -p lists/partial cache || return 1
    apt() { apt-get -qq -o Dir::State::Lists="$scratch/lists" -o Dir::Cache="$scratch/cache" -o APT::Sandbox::User="$(id -un)" "$@"; }
    apt update && apt download prometheus || return 1
    apt download promtool 2>/dev/null || true # a package of its own from Debian 13 on
    for package in ./*.deb; do dpkg-deb -x "$package" root || return 1; done
    mv root/usr/bin/prometheus root/usr/bin/promtool "$tools/bin/"
)

from_conda() {
    have micromamba || return 1
    rm -rf "${tools:?}/$1"
    micromamba create -qy -p "$tools/$1" --override-channels -c conda-forge --no-deps "$1" >/dev/null || return 1
    ln -sf "$tools/$1/bin/$1" "$tools/bin/$1"
}

missing=
{ have prometheus && have promtool; } || prometheus_from_apt || missing="$missing prometheus promtool"
have docker-compose || from_conda docker-compose || missing="$missing docker-compose"
have kustomize || from_conda kustomize || missing="$missing kustomize"

if [ -n "$missing" ]; then
    echo "Could not install:$missing. Put them on PATH to run every test in tests/ops." >&2
    [ "${CI:-}" != true ]
fi
