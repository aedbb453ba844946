#!/bin/sh
# Create or update .venv with the interpreter $1, from wheels only, at the versions in constraints.txt.
set -eu

is_supported_python() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null; }
run_installer() { "$@" --only-binary :all: --constraint constraints.txt; }

install_with_uv() {
    # uv does not read pip's configuration, so it would bypass a configured index.
    if .venv/bin/python -m pip config list | grep -Eq '\.(index-url|no-index)='; then
        return 1
    fi
    run_installer .venv/bin/python -m pip install --quiet uv &&
        run_installer .venv/bin/uv pip install --python .venv/bin/python --system-certs --compile-bytecode \
            --editable '.[dev]'
}

if ! is_supported_python "$1"; then
    echo "paperdesk needs Python 3.15 or later. Install it with 'uv python install 3.15', with" \
        "'pyenv install 3.15' or from https://www.python.org/downloads/, then run make again." \
        "To select an interpreter, pass PYTHON=/path/to/python3.15 to make." >&2
    exit 1
fi

if is_supported_python .venv/bin/python; then
    .venv/bin/python -m pip --version >/dev/null 2>&1 || .venv/bin/python -m ensurepip
else
    "$1" -m venv --clear .venv
fi

if ! install_with_uv; then
    echo "Installing with pip."
    run_installer .venv/bin/python -m pip install --editable '.[dev]'
fi
