# Every target does its own set-up, in .venv and build/. Kafka needs Java 17+ and Maven.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
# uv installs the tests' 170 packages in a tenth of pip's time. It reads no pip.conf: name a mirror in UV_DEFAULT_INDEX.
INSTALL_QUICKLY := $(BIN)/uv pip install --quiet --system-certs --python $(BIN)/python --constraint constraints.txt
SOURCES := $(shell find ir topics workers -type f -not -name '*.pyc')
PACKAGING := pyproject.toml setup.py MANIFEST.in

# .venv runs the sources as they are. This runs the package as users install it, with its core compiled.
COMPILED := PYTHONPATH=$(CURDIR)/build/compiled
# The same, from a C compiler that optimises less and so takes half as long.
COMPILED_QUICKLY := PYTHONPATH=$(CURDIR)/build/compiled-quickly
QUICK_JAVA := JAVA_HOME=$(CURDIR)/build/java

# Makes its targets at the same time, prints each one's output when it ends, and fails if any of them does.
SIDE_BY_SIDE := --jobs --keep-going --no-print-directory $(if $(filter output-sync,$(.FEATURES)),--output-sync)
CHECKS := conformance-reported conformance-sources conformance-traces conformance-judge

# Each of the tests' processes would otherwise compile every test file again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-compiled test-uncompiled end-to-end test-tools agents tracers lint conformance $(CHECKS) bench docs clean

demo: .venv/run.stamp
	$(BIN)/milena demo

test:
	$(MAKE) $(SIDE_BY_SIDE) test-compiled test-uncompiled lint

# More processes than cores, since tests on Kafka mostly wait.
test-compiled: build/compiled-quickly build/java/kafka.jsa test-tools
	$(COMPILED_QUICKLY) $(QUICK_JAVA) $(BIN)/pytest -q -n 6 -m 'not uncompiled and not end_to_end'

# It begins while the core compiles, and so leaves the bytecode of the tests and their imports for the six above.
# Those run the property tests in full, so a quarter of the drawn streams and mutants will do here.
test-uncompiled: build/java/kafka.jsa
	MILENA_FUZZ=0.25 $(QUICK_JAVA) $(BIN)/pytest -q -m 'uncompiled or core'

# The tests that drive other programs, such as a browser or an object store, or that kill a whole pipeline's services.
end-to-end: build/compiled-quickly build/java/kafka.jsa build/vercel/installed.stamp test-tools
	$(COMPILED_QUICKLY) $(QUICK_JAVA) $(BIN)/pytest -q -n 4 -m 'end_to_end and not alone'
	$(COMPILED_QUICKLY) $(QUICK_JAVA) $(BIN)/pytest -q -m alone

test-tools:
	sh scripts/install-test-tools.sh

# Real coding agents, and all that they talk to, in a network namespace with only loopback. Needs Linux and Node 20+.
# Kafka's jars are fetched first, since nothing can be once inside.
agents: .venv/dev.stamp build/agents/installed.stamp
	$(BIN)/python -c 'from milena.topics.broker.install import find_jars; find_jars()'
	unshare --map-root-user --net sh -c 'PATH=$$PATH:/usr/sbin:/sbin; ip link set lo up && $(BIN)/pytest -q tests/agents'

# Real tracers around the providers' SDKs, likewise with only loopback.
tracers: .venv/dev.stamp build/tracers/installed.stamp
	unshare --map-root-user --net sh -c 'PATH=$$PATH:/usr/sbin:/sbin; ip link set lo up && $(BIN)/pytest -q tests/tracers'

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy deploy/grafana deploy/prometheus scripts
	PYTHONPATH=.venv/namespace $(BIN)/lint-imports

conformance:
	$(if $(CONFORMANCE),,$(error Name the outside checks' program with CONFORMANCE=PATH))
	$(MAKE) $(SIDE_BY_SIDE) $(CHECKS)

$(CHECKS): conformance-%: build/compiled .venv/dev.stamp
	$(COMPILED) $(CONFORMANCE) $* --command $(BIN)/milena

bench: .venv/bench.stamp build/compiled build/gateways/installed.stamp
	$(COMPILED) $(BIN)/python -m tests.benchmarks.core $(LOGS)
	$(COMPILED) $(BIN)/python -m tests.benchmarks.worker
	$(COMPILED) $(BIN)/python -m tests.benchmarks.pipeline
	$(COMPILED) $(BIN)/python -m tests.benchmarks.backlog
	$(COMPILED) $(BIN)/python -m tests.benchmarks.batch_calls
	$(COMPILED) $(BIN)/python -m tests.benchmarks.steps
	$(COMPILED) $(BIN)/python -m tests.benchmarks.gateways
	$(COMPILED) $(BIN)/python -m tests.benchmarks.gateway_bodies
	$(COMPILED) $(BIN)/python -m tests.benchmarks.files --log $(LOGS)
	$(COMPILED) $(BIN)/python -m tests.benchmarks.transfer
	$(COMPILED) $(BIN)/python -m tests.benchmarks.sources
	$(COMPILED) $(BIN)/python -m tests.benchmarks.ledger
	$(COMPILED) $(BIN)/python -m tests.benchmarks.conversations
	$(COMPILED) $(BIN)/python -m tests.benchmarks.deciding

docs: .venv/dev.stamp
	$(BIN)/python scripts/fidelity.py > docs/fidelity.md
	$(BIN)/python deploy/grafana/generate.py
	$(BIN)/python deploy/prometheus/for_kubernetes.py > deploy/kubernetes/alerts.yaml

clean:
	rm -rf .venv build *.egg-info

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Milena needs Python 3.11+: set PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/run.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

# The tests read only a table of LiteLLM's, so its dependencies are left out.
# mypy and import-linter name a module by its folders, so they read the sources through these links.
.venv/dev.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) uv
	$(INSTALL_QUICKLY) --editable '.[dev]'
	$(INSTALL_QUICKLY) --no-deps litellm
	mkdir -p .venv/namespace/milena
	for folder in ir topics workers; do ln -sfn ../../../$$folder .venv/namespace/milena/$$folder; done
	touch $@ .venv/run.stamp

.venv/bench.stamp: .venv/dev.stamp
	$(INSTALL) --editable '.[dev,bench]'
	touch $@

# It builds from a copy, so that .venv can be filled from this folder at the same time.
# PIP_COMPILE spares the bytecode of the build's own tools.
build/compiled-quickly: export MYPYC_OPT_LEVEL = g
build/compiled build/compiled-quickly: $(SOURCES) $(PACKAGING) scripts/native_structs.py scripts/struct_access.h | $(BIN)/pip
	@echo "Compiling the core, which takes a few minutes."
	rm -rf $@ $@-source
	mkdir -p $@-source
	cp -R ir topics workers scripts $(PACKAGING) README.md LICENSE $@-source
	PIP_COMPILE=0 $(INSTALL) --compile --no-deps --target $@ $@-source/
	rm -rf $@-source
	touch $@

# This also fetches Kafka's jars.
build/java/kafka.jsa: topics/broker/pom.xml tests/support/quick_java.py | .venv/dev.stamp
	rm -rf $(@D)
	$(BIN)/python -m tests.support.quick_java $(@D)

build/agents/installed.stamp: tests/agents/package.json
build/vercel/installed.stamp: tests/stored/vercel/package.json
build/agents/installed.stamp build/vercel/installed.stamp:
	mkdir -p $(@D)
	cp $< $(@D)
	cd $(@D) && npm install --no-package-lock --no-audit --no-fund
	touch $@

build/tracers/installed.stamp: tests/tracers/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --no-compile --requirement $<
	touch $@

# The gateways that the pipeline is measured against. LiteLLM's proxy needs other versions of what the tests use.
build/gateways/installed.stamp: tests/benchmarks/gateway-peers.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --no-compile --requirement $<
	touch $@
