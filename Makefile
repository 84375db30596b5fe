# Each target makes its own environment in .venv and builds what it needs.
PYTHON ?= python3
CUDA ?= 12.8
export PATH := $(CURDIR)/.venv/bin:$(PATH)
RUN := .venv/bin/python
CXX_FILES := $(shell find csrc -type f)

.PHONY: build wheel toolchain demo test lint format bench clean

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(RUN) -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb')); \
	  print(*p['build-system']['requires'], *p['dependency-groups']['dev'], sep='\n')" \
	  > .venv/requirements.txt
	$(RUN) -m pip install --quiet -r .venv/requirements.txt
	touch $@

build: .venv/ready
	$(RUN) setup.py --quiet build_ext --inplace

# For this machine, from the objects of `make build`. .ci/build-wheel makes a release wheel.
wheel: .venv/ready
	rm -rf build/lib.* dist/*.whl
	$(RUN) -m pip wheel --quiet --no-build-isolation --no-deps --wheel-dir dist .

# What a release wheel is built and repaired with. The sysroot sets the oldest glibc that it needs.
toolchain:
	rm -rf .toolchain
	micromamba create --quiet --yes --prefix $(CURDIR)/.toolchain --override-channels \
	  --channel conda-forge cuda-nvcc=$(CUDA) cuda-cudart-static=$(CUDA) gxx_linux-64=13 \
	  sysroot_linux-64=2.28 auditwheel patchelf wheel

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
	rm -rf build dist wheelhouse fused_conv_bn/*.so
