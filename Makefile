VERSION := $(shell cat .python-version)
BIN := .venv/bin

ifdef ROS_DISTRO
# A sourced ROS supplies rclpy, built for the system's Python. The wheels must not mix with it.
PYTHON ?= /usr/bin/python3
VENV_FLAGS := --system-site-packages
KEEP_NUMPY := $$($(PYTHON) -c 'import numpy; print("numpy<2" if numpy.__version__ < "2" else "")')
else
PYTHON ?= python$(VERSION)
ROS_WHEELS := ,ros-wheels
endif

# Named for the interpreter, so that an environment made by another one is replaced.
PYTHON_VERSION := $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null)
VENV_STAMP := .venv/.python-$(PYTHON_VERSION)$(ROS_DISTRO)

# pip skips compiling the modules that are never imported, so the rest must be cached on first use.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint pytest settings

demo: .venv/.demo
	$(BIN)/agcosplace demo --overwrite

test: lint pytest

pytest: .venv/.test
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

settings: .venv/.demo
	$(BIN)/python -m agcosplace_ros.ros.tools.reference

$(VENV_STAMP):
	$(if $(PYTHON_VERSION),,$(error $(PYTHON) is missing. Install Python $(VERSION) (`pyenv install $(VERSION)` or `uv python install $(VERSION)`), or name a Python from 3.10 to $(VERSION) with `make PYTHON=...`))
	$(PYTHON) -m venv --clear $(VENV_FLAGS) .venv
	touch .venv/COLCON_IGNORE $@

# The demo needs no torch, which is most of the download.
.venv/.demo: EXTRAS := tools
.venv/.test: EXTRAS := tools,torch,cluster,dev
.venv/.demo .venv/.test: setup.py requirements-flight.txt $(VENV_STAMP)
	$(BIN)/pip install --no-compile --editable '.[$(EXTRAS)$(ROS_WHEELS)]' $(KEEP_NUMPY)
	touch .venv/.demo $@
