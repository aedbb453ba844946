PYTHON ?= $(shell for p in python3.15 python3; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null && echo $$p && exit; done; \
	uv python find --system 3.15 2>/dev/null)
BIN := .venv/bin

.PHONY: setup demo test lint bench

setup: .venv/installed
	@sh scripts/get-redis.sh .venv/redis

demo: setup
	$(BIN)/paperdesk demo

test: setup
	$(BIN)/pytest -n 2 --dist worksteal

bench: setup
	$(BIN)/python -m benchmarks $(ROWS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	@sh scripts/create-venv.sh "$(PYTHON)"
	@touch $@
