PYTHON ?= python3
PYTHON310 ?= python3.10
BIN := .venv/bin

.PHONY: demo lint dist test test-transformers test-onnx test-ray test-dist test-oneflow

demo: .venv/demo.installed
	$(BIN)/python scripts/text_to_image_sd_enterprise.py --model demo --prompt "a red star on snow" --saved_image demo.png

lint: .venv/lint.installed .venv/onnx.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

dist: .venv/build.installed
	rm -f dist/onediff_sd-*
	$(BIN)/python -m build

test: .venv/test.installed
	$(BIN)/python -m pytest -n 2

test-transformers: .venv/test.installed .venv/torchao
	PYTHONPATH=.venv/torchao $(BIN)/python -m pytest -n 2 tests/regional tests/backends/inductor \
		tests/backends/test_fused_transformers.py tests/bench/test_command.py

test-onnx: .venv/test.installed .venv/onnx.installed .venv/optimum
	$(BIN)/python -m pytest -n 2 tests/export

test-ray: .venv/test.installed .venv/ray.installed
	$(BIN)/python -m pytest tests/on_ray

test-dist: .venv/test.installed dist
	$(BIN)/python -m pytest tests/dist

test-oneflow: .venv-oneflow/installed
	.venv-oneflow/bin/python -m pytest tests/backends/oneflow/installed

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/build.installed: | $(BIN)/python
	$(BIN)/python -m pip install build
	touch $@

# Apart from the other packages, because it prints warnings whenever diffusers is imported.
.venv/torchao: | $(BIN)/python
	$(BIN)/python -m pip install --no-deps --target $@ "torchao==0.17.*"

# Optimum needs transformers 4. The tests put this folder first on the path of the process that runs it.
.venv/optimum: | $(BIN)/python
	$(BIN)/python -m pip install --no-deps --no-compile --target $@ "optimum-onnx==0.1.*" "optimum==2.1.*" \
		"transformers==4.57.*" "tokenizers==0.22.*" "huggingface_hub==0.36.*" "diffusers==0.35.*"

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[$*]"
	touch $@

.venv-oneflow/installed: pyproject.toml
	$(PYTHON310) -m venv .venv-oneflow
	.venv-oneflow/bin/python -m pip install -e ".[oneflow,test]"
	touch $@
