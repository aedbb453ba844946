#!/bin/sh
# Get the browser that the dashboard's tests drive, if there is none.
has() { command -v "$1" >/dev/null 2>&1; }

if ! has chromium && has apt-get; then
    [ "$(id -u)" = 0 ] || as_root="sudo -n"
    $as_root apt-get update -qq && $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq chromium
fi
has chromium || echo "Could not get chromium, which the dashboard's browser tests need on PATH." >&2
