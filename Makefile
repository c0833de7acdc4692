PYTHON ?= python3
TORCH := torch==2.13.0

.PHONY: demo test test-all lint gpu-check bench bench-gpu clean

demo: .venv-demo/ready
	.venv-demo/bin/python examples/classify.py --devices 2

# Three test processes keep two cores busy, since many tests wait for another process.
PYTEST := -m pytest -n 3 --dist worksteal -q
test: SKIPPED := and not slow
test-all: .venv/quantisers
test test-all: .venv/ready .venv/timm
	.venv/bin/python -m tests.standin -c pass & $(MAKE) lint; status=$$?; wait; exit $$status  # the first builds it
	.venv/bin/python -m compileall -q src benchmarks tests  # for the many processes that tests start
	.venv/bin/python $(PYTEST) -m "not cuda $(SKIPPED)"
	STANDIN_BLOCKING=1 .venv/bin/python -m tests.standin $(PYTEST) -m "cuda $(SKIPPED)"

# Apart, and without torchvision, which does not import beside torch's CPU build. transformers would try to.
.venv/timm: | .venv/ready
	.venv/bin/pip install --quiet --no-deps --target $@ timm

# Apart too, or peft and transformers would import them in every test.
.venv/quantisers: | .venv/ready
	.venv/bin/pip install --quiet --no-deps --target $@ torchao bitsandbytes

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# It installs nothing. Where the installed torch sees no GPU, it takes that of `make test`, if that is there.
gpu-check:
	@python=$(PYTHON); \
	if [ -f .venv/ready ] && ! $$python -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null; then \
		python=.venv/bin/python; \
	fi; \
	$$python -c 'import torch' 2>/dev/null || { \
		echo "$$python has no torch. Name one that has, as in: make gpu-check PYTHON=venv/bin/python"; exit 1; }; \
	PYTHONPATH="$(CURDIR)/src" STANDIN_BLOCKING=1 $$python -m tests.standin -m benchmarks.gpu.check $(ARGS)

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks.compare $(ARGS)

bench-gpu: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks.gpu $(ARGS)

clean:
	rm -rf .venv .venv-demo .venv-bench

.venv-demo/ready: EXTRAS := examples
.venv/ready: EXTRAS := test,examples,plot,tensorboard,huggingface,ray,s3,mlflow,wandb
.venv-bench/ready: EXTRAS := bench

%/ready: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet $(TORCH) --editable ".[$(EXTRAS)]"
	touch $@
