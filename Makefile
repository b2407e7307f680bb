PYTHON ?= python3
PYTHON310 ?= python3.10
BIN := .venv/bin
OLDEST := .venv-oldest/bin
INSTALL := -m pip install --no-compile

# Python compiles only the files that are imported, and must be allowed to keep them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test-comfyui
.PHONY: soak-serve install-newest test-oldest
.PHONY: demo lint dist test test-models test-transformers test-onnx test-serve test-ray test-dist test-oneflow

demo: .venv/demo.installed
	$(BIN)/python scripts/text_to_image_sd_enterprise.py --model demo --prompt "a red star on snow" --saved_image demo.png

lint: .venv/lint.installed .venv/onnx.installed .venv/serve.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

dist: .venv/build.installed
	rm -f dist/onediff_sd-*
	$(BIN)/python -m build

test: .venv/test.installed
	$(BIN)/python -m pytest -n 2

test-models: .venv/test.installed
	$(BIN)/python -m pytest tests/sweep

test-transformers: .venv/test.installed .venv/torchao
	PYTHONPATH=.venv/torchao $(BIN)/python -m pytest -n 2 tests/regional tests/backends/inductor \
		tests/backends/test_fused_transformers.py tests/bench/test_command.py

test-onnx: .venv/test.installed .venv/onnx.installed .venv/optimum
	$(BIN)/python -m pytest -n 2 tests/export

test-serve: .venv/test.installed .venv/serve.installed
	$(BIN)/python -m pytest tests/serve

soak-serve: .venv/test.installed .venv/serve.installed
	$(BIN)/python -m tests.serve.soak

test-ray: .venv/test.installed .venv/serve.installed .venv/ray.installed
	$(BIN)/python -m pytest tests/on_ray

test-dist: .venv/test.installed dist
	$(BIN)/python -m pytest tests/dist

# COMFYUI is a checkout. COMFYUI_PYTHON is the Python that has its requirements, if .venv has not.
test-comfyui: .venv/test.installed
	COMFYUI="$(COMFYUI)" COMFYUI_PYTHON="$(COMFYUI_PYTHON)" $(BIN)/python -m pytest tests/comfyui/real

test-oldest: .venv-oldest/installed
	$(OLDEST)/python -m pytest -n 2 tests/cli/test_script.py tests/cli/test_onediff_script.py tests/stored \
		tests/kernels/jit/test_build.py tests/scenarios/test_lora.py

test-oneflow: .venv-oldest/installed
	$(OLDEST)/python -m pytest tests/backends/oneflow/installed

# Without this, the other targets keep whatever versions .venv has.
install-newest: | $(BIN)/python
	$(BIN)/python $(INSTALL) -r requirements-newest.txt -e ".[lint,onnx,ray,serve,test]"
	cd .venv && touch demo.installed lint.installed onnx.installed ray.installed serve.installed test.installed

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python $(INSTALL) -e .
	touch $@

.venv/build.installed: | $(BIN)/python
	$(BIN)/python $(INSTALL) build
	touch $@

# Apart from the other packages, because it prints warnings whenever diffusers is imported.
.venv/torchao: | $(BIN)/python
	$(BIN)/python $(INSTALL) --no-deps --target $@ torchao

# Optimum needs transformers 4. The tests put this folder first on the path of the process that runs it.
.venv/optimum: | $(BIN)/python
	$(BIN)/python $(INSTALL) --no-deps --target $@ "optimum-onnx==0.1.*" "optimum==2.1.*" \
		"transformers==4.57.*" "tokenizers==0.22.*" "huggingface_hub==0.36.*" "diffusers==0.35.*"

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python $(INSTALL) -e ".[$*]"
	touch $@

# The oldest Python and libraries that we support. OneFlow needs that Python, so it is tested here too.
.venv-oldest/installed: pyproject.toml requirements-oldest.txt
	$(PYTHON310) -m venv .venv-oldest
	$(OLDEST)/python $(INSTALL) -r requirements-oldest.txt -e ".[oneflow,test]"
	touch $@
