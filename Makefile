# Each target builds what it needs in $(VENV). uv finds or downloads the interpreter that .python-version names.
VENV ?= .venv
PYTHON_VERSION := $(shell cat .python-version)
UV := .venv-uv/bin/uv
BIN := $(VENV)/bin
INSTALL := $(UV) pip install --quiet --compile-bytecode --python $(BIN)/python
PYTEST := $(BIN)/python -m pytest --dist loadfile

# Without this, uv rejects a proxy whose certificate only the operating system trusts.
export UV_SYSTEM_CERTS ?= true

.PHONY: install demo test test-without-torch integration lint docs

install: $(VENV)/.package

demo: $(VENV)/.package
	$(BIN)/python -m pretrain.demo

test: $(VENV)/.torch
	$(PYTEST) -n 2 -m "not slow"

test-without-torch: $(VENV)/.dev
	$(PYTEST) -n 2 -m "not slow and not torch"

# Downloads published models (5 GB). Tests whose servers are not on the PATH are skipped; .ci/run lists them.
# It has a third worker, as its tests spend much of their time waiting.
integration: $(VENV)/.torch $(VENV)/transformers-4 $(VENV)/cuda-compiler
	TRANSFORMERS_4=$(VENV)/transformers-4 CUDA_COMPILER=$(VENV)/cuda-compiler $(PYTEST) -n 3 -m slow -rs

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Regenerates the reference pages from the source.
docs: $(VENV)/.package
	$(BIN)/python docs/reference.py

# Interpreters are looked up from /: in the checkout, pyenv's shims fail unless pyenv has the version in .python-version.
create_venv = cd / && "$(abspath $(UV))" venv --clear $(1) "$(abspath $(@D))"

.venv-uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/.venv-uv"
	.venv-uv/bin/python -m pip install --quiet -c constraints.txt uv

# Rebuilds an environment whose interpreter is missing or has another version.
ifneq ($(shell $(BIN)/python -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null),$(PYTHON_VERSION))
.PHONY: $(VENV)/pyvenv.cfg
endif
$(VENV)/pyvenv.cfg: | $(UV)
	$(call create_venv,--seed --python $(PYTHON_VERSION))

$(VENV)/.package: pyproject.toml constraints.txt $(VENV)/pyvenv.cfg
	$(INSTALL) -c constraints.txt -e .
	touch $@

$(VENV)/.dev: $(VENV)/.package
	$(INSTALL) -c constraints.txt -e '.[dev]'
	touch $@

$(VENV)/.torch: $(VENV)/.dev
	$(INSTALL) -c constraints.txt -e '.[reference]'
	touch $@

# Installs the packages $(1) into the target directory, which appears only once it is complete.
define install_into_target
rm -rf $@ $@.partial
$(INSTALL) --no-deps --target $@.partial $(1)
mv $@.partial $@
endef

$(VENV)/transformers-4: $(VENV)/pyvenv.cfg
	$(call install_into_target,'transformers<5' 'huggingface-hub<1' 'tokenizers<0.23')

# Compiles for GPUs without one. It must have the version of jax.
JAX_VERSION := $(shell sed -n 's/^jax==//p' constraints.txt)
$(VENV)/cuda-compiler: $(VENV)/.package
	$(call install_into_target,jax-cuda13-pjrt==$(JAX_VERSION) jax-cuda13-plugin==$(JAX_VERSION))

# For benchmarks/word_vectors.py. gensim does not build on Python 3.14.
GENSIM_PYTHON := '>=3.10,<3.14'
.venv-gensim/.installed: constraints.txt | $(UV)
	$(call create_venv,--python $(GENSIM_PYTHON))
	$(UV) pip install --quiet --python $(@D)/bin/python $(shell grep ^gensim== constraints.txt)
	touch $@
