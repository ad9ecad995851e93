PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PROMPT ?= Explain in a short paragraph why the sky is blue.
BIN := .venv/bin
OLLAMA := build/ollama/bin/ollama

.PHONY: run test lint types bench clean

run: .venv/installed
	$(BIN)/mlxrunner run "$(MODEL)" "$(PROMPT)"

test: .venv/installed-dev $(OLLAMA)
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy cannot follow the package-dir map, so it reads a tree of links laid out as the wheel is.
types: .venv/installed-dev
	rm -rf build/types && mkdir -p build/types/mlxrunner
	@ln -s $(addprefix $(CURDIR)/,$(filter-out %__pycache__,$(wildcard runner/*)) models cache tokenizer) build/types/mlxrunner/
	$(BIN)/mypy -p mlxrunner

bench: .venv/installed-dev
	$(BIN)/python -m bench $(ARGS)

clean:
	rm -rf .venv build *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[dev,vision]"
	$(BIN)/pip install --quiet --no-deps dflash==0.1.0  # a test reference whose MLX half needs none of its pins
	touch $@ .venv/installed

# The real Ollama, as a parent and to write a store. Without micromamba the tests use the one on PATH, or skip.
$(OLLAMA):
	@if command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix $(CURDIR)/build/ollama --channel conda-forge 'ollama=0.24=cpu*'; \
	fi
