# Each target makes its own environment in .venv and builds what it needs.
PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
RUN := .venv/bin/python
CXX_FILES := $(shell find csrc -type f)

.PHONY: build demo test lint format bench clean

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(RUN) -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb')); \
	  print(*p['build-system']['requires'], *p['dependency-groups']['dev'], sep='\n')" \
	  > .venv/requirements.txt
	$(RUN) -m pip install --quiet -r .venv/requirements.txt
	touch $@

build: .venv/ready
	$(RUN) setup.py --quiet build_ext --inplace

demo: build
	$(RUN) -m fused_conv_bn $(ARGS)

test: build
	$(RUN) -m pytest $(ARGS)

bench: build
	$(RUN) -m benchmarks $(or $(ARGS),thin)

lint: .venv/ready
	$(RUN) -m ruff check
	$(RUN) -m ruff format --check
	.venv/bin/clang-format --dry-run --Werror $(CXX_FILES)
	$(RUN) -m mypy

format: .venv/ready
	$(RUN) -m ruff check --fix-only
	$(RUN) -m ruff format
	.venv/bin/clang-format -i $(CXX_FILES)

clean:
	rm -rf build fused_conv_bn/*.so
