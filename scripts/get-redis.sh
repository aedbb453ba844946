#!/bin/sh
# Get a Redis server if there is none of version 6.2 or later.
# Failing to is not an error: the daemon then runs its bus in process.
prefix="$PWD/$1"

has() { command -v "$1" >/dev/null 2>&1; }
# Workers need XAUTOCLAIM, which Redis 6.2 added.
is_supported_server() { "$1" --version 2>/dev/null | grep -Eq ' v=(6\.[2-9]|[7-9]\.|[1-9][0-9]+\.)'; }
found() {
    is_supported_server redis-server || is_supported_server valkey-server ||
        is_supported_server "$prefix/bin/redis-server"
}

for conda in micromamba mamba conda; do
    if ! found && has "$conda"; then
        echo "Installing Redis from conda-forge into $1"
        "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge redis-server
    fi
done
if ! found && has brew; then
    brew install redis
fi
if ! found && has apt-get && [ "$(id -u)" = 0 ]; then
    apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq redis-server
fi
found || echo "Could not get Redis 6.2 or later, so the bus will run in process and Redis tests are skipped." \
    "Install redis-server or valkey-server to change that." >&2
