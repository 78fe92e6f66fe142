# make run | test | test-slow | coverage | test-system | format | lint | bench | install | uninstall | deps

PREFIX ?= /usr/local
SYSCONFDIR ?= $(if $(filter /usr /usr/local,$(PREFIX)),/etc,$(PREFIX)/etc)

# The system's Python comes first, as only it can import the distribution's pyverbs.
USABLE := import ensurepip, os, sys, sysconfig; \
	sys.exit(sys.version_info < (3, 11) or not os.path.exists(sysconfig.get_path("include") + "/Python.h"))
PYTHON ?= $(shell for p in /usr/bin/python3 python3; do $$p -c '$(USABLE)' 2>/dev/null && echo $$p && break; done)
NEW_VENV = $(or $(PYTHON),$(error Python 3.11 or later is needed, with venv and its headers; \
	on Debian: apt-get install python3-venv python3-dev gcc)) -m venv --system-site-packages

VENV := .venv
BIN := $(VENV)/bin
C_SOURCES := $(wildcard phcsyncd/native/*.[ch] phcsyncd/native/*/*.[ch])

# What the tests and benchmarks use, by Debian 12's names.
PACKAGES := gcc g++ make git pkg-config python3-venv python3-dev python3-pyverbs ibverbs-providers \
	libibverbs-dev prometheus tshark tcpdump gcc-aarch64-linux-gnu libc6-dev-arm64-cross \
	qemu-user qemu-system-x86 mmdebstrap debian-archive-keyring systemd-container buildah \
	busybox-static cpio kmod e2fsprogs xz-utils zstd

.PHONY: run test test-slow coverage test-system format lint bench bytecode deps install uninstall clean

run: $(VENV)/.run
	$(BIN)/phcsyncd run $(ARGS) \
		--runtime-dir "$${PHCSYNCD_RUNTIME_DIR:-build/run}" --state-dir "$${PHCSYNCD_STATE_DIR:-build/state}"

# Most tests wait for a daemon, so twice as many run at once as two cores would suggest.
test: bytecode
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	$(BIN)/pytest -m "not slow and not alone" --numprocesses 4 --dist worksteal
	$(BIN)/pytest -m "not slow and alone"
endif

test-slow: bytecode
	$(BIN)/pytest -m "slow and not alone" --numprocesses 2 --dist worksteal
	$(BIN)/pytest -m "slow and alone"

coverage: bytecode
	$(BIN)/coverage run -m pytest -m "not slow and not alone" \
		$(patsubst %,tests/test_%.py,model bound arithmetic reader checked causes stores history lifecycle to_stamp to_utc aligned named_hosts)
	$(BIN)/coverage report --include 'phcsyncd/model/*'
	$(BIN)/coverage report --include 'phcsyncd/clock/*'

test-system: deps $(VENV)/.dev
	$(BIN)/pytest tests/system $(ARGS)

format: $(VENV)/.dev
	$(BIN)/ruff check --quiet --fix-only .
	$(BIN)/ruff format --quiet .

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: bytecode
	$(BIN)/python -m benchmarks $(ARGS)

# As an install has it. Under PYTHONDONTWRITEBYTECODE, every command would compile the package anew.
bytecode: $(VENV)/.dev
	$(BIN)/python -m compileall -q phcsyncd

deps:
	apt-get update -qq
	DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $(PACKAGES)

$(BIN)/python:
	$(NEW_VENV) $(VENV)

$(VENV)/.run: pyproject.toml setup.py $(C_SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml setup.py $(C_SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.run

ROOT := $(DESTDIR)$(PREFIX)
VERSION := $(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' phcsyncd/__init__.py)
COMPLETIONS := bash:bash-completion/completions/phcsyncd zsh:zsh/site-functions/_phcsyncd \
	fish:fish/vendor_completions.d/phcsyncd.fish
# Each file of systemd/, and where under PREFIX it goes.
FILES := phcsyncd.service:lib/systemd/system/phcsyncd.service \
	phcsyncd.socket:lib/systemd/system/phcsyncd.socket \
	phcsyncd.sysusers:lib/sysusers.d/phcsyncd.conf phcsyncd.tmpfiles:lib/tmpfiles.d/phcsyncd.conf \
	70-phcsyncd.rules:lib/udev/rules.d/70-phcsyncd.rules

install:
	umask 022 && $(NEW_VENV) "$(ROOT)/lib/phcsyncd"
	umask 022 && "$(ROOT)/lib/phcsyncd/bin/python" -m pip install --quiet --ignore-installed .
	printf '#!%s -P\nfrom phcsyncd.cli import main\n\nmain()\n' '$(PREFIX)/lib/phcsyncd/bin/python' | \
		install -D -m755 /dev/stdin "$(ROOT)/bin/phcsyncd"
	install -D -m644 phcsyncd/native/include/phcsync.h "$(ROOT)/include/phcsync.h"
	printf 'prefix=%s\n\nName: phcsync\nDescription: %s\nVersion: %s\nCflags: -I$${prefix}/include\n' \
		'$(PREFIX)' 'Header-only reader for phcsyncd' '$(VERSION)' | \
		install -D -m644 /dev/stdin "$(ROOT)/share/pkgconfig/phcsync.pc"
	set -e; for pair in $(FILES); do \
		sed 's|/usr/local/|$(PREFIX)/|; s|/etc/phcsyncd.toml|$(SYSCONFDIR)/phcsyncd.toml|' "systemd/$${pair%:*}" | \
		install -D -m644 /dev/stdin "$(ROOT)/$${pair#*:}"; done
	set -e; for pair in $(COMPLETIONS); do \
		_PHCSYNCD_COMPLETE=$${pair%:*}_source "$(ROOT)/lib/phcsyncd/bin/python" -P -m phcsyncd | \
		install -D -m644 /dev/stdin "$(ROOT)/share/$${pair#*:}"; done
	test -e "$(DESTDIR)$(SYSCONFDIR)/phcsyncd.toml" || \
		install -D -m644 config/phcsyncd.toml "$(DESTDIR)$(SYSCONFDIR)/phcsyncd.toml"

# The history stays, and so does a config that was edited.
uninstall:
	rm -rf "$(ROOT)/lib/phcsyncd"
	rm -f "$(ROOT)/bin/phcsyncd" "$(ROOT)/include/phcsync.h" "$(ROOT)/share/pkgconfig/phcsync.pc"
	for pair in $(FILES); do rm -f "$(ROOT)/$${pair#*:}"; done
	for pair in $(COMPLETIONS); do rm -f "$(ROOT)/share/$${pair#*:}"; done
	! cmp -s config/phcsyncd.toml "$(DESTDIR)$(SYSCONFDIR)/phcsyncd.toml" || \
		rm "$(DESTDIR)$(SYSCONFDIR)/phcsyncd.toml"

clean:
	rm -rf $(VENV) build dist *.egg-info phcsyncd/native/*.so phcsyncd/native/*/*.so
