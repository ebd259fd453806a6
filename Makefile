PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
export TFROBUST_DATA ?= $(abspath ../shared/data)

BENCHMARKS = fit_overhead step_speed xla_step two_workers save_stall unet_step input_speed audit_speed audit_inputs onnx_prediction
LONG_BENCHMARKS = recovery resume_time soak clean_runs audit_scaling audit_memory coco_index large_image large_tasks backend_counts accuracy encoder_choice wrong_masks

.PHONY: demo test test-slow test-all test-io lint bench bench-long bench-gpu

demo: $(VENV)/.installed
	rm -rf runs/demo
	$(BIN)/tfrobust train samples/nuclei --out runs/demo --minutes 2

test: $(VENV)/.installed
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow"

test-slow: $(VENV)/.installed
	$(BIN)/python -m pytest -n 2 --dist loadfile -m slow

test-all: test test-slow

# The core and the DICOM and OpenEXR readers, on the TensorFlow that tensorflow-io loads beside.
# oneDNN is on here, as it is by default on some processors only.
test-io: .venv-io/.installed
	.venv-io/bin/python -c "import tensorflow_io"
	TF_ENABLE_ONEDNN_OPTS=1 .venv-io/bin/python -m pytest -n 2 --dist loadfile -m "costly or sampled or not slow" tests/segmentation/data tests/faults tests/core/guards tests/core/training

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed
	$(BIN)/pip install --quiet -e ".[bench]"
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

bench-long: $(VENV)/.installed
	$(BIN)/pip install --quiet -e ".[bench]"
	for name in $(LONG_BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done
	TFROBUST_FULL_GRID=1 $(BIN)/python -m pytest tests/segmentation/networks/test_contract.py

# PyTorch brings a CUDA of its own, which would take the place of TensorFlow's.
bench-gpu: $(VENV)/.installed .venv-torch/.installed
	if nvidia-smi -L >/dev/null 2>&1; then $(BIN)/pip install --quiet -e ".[gpu]"; fi
	$(BIN)/python -m benchmarks.gpu --torch-python .venv-torch/bin/python

.venv-torch/.installed: setup.cfg
	$(PYTHON) -m venv .venv-torch
	.venv-torch/bin/pip install --quiet -e ".[bench-gpu]"
	touch $@

$(VENV)/.installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -e ".[test,lint]"
	touch $@

.venv-io/.installed: setup.cfg
	$(PYTHON) -m venv .venv-io
	.venv-io/bin/pip install --quiet -e ".[io,test]"
	touch $@
