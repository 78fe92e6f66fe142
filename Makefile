# make run | install | uninstall | library | deb | rpm | wheels
# make deps | format | lint | test | test-least | test-slow | coverage | test-system | test-release | bench
# make dashboard

PREFIX ?= /usr/local
SYSCONFDIR ?= $(if $(filter /usr /usr/local,$(PREFIX)),/etc,$(PREFIX)/etc)

# The system's Python comes first, as only it can import the distribution's pyverbs.
# On RHEL 9 that one is too old, and the later ones have only their versioned names.
USABLE := import ensurepip, os, sys, sysconfig; \
	sys.exit(sys.version_info < (3, 11) or not os.path.exists(sysconfig.get_path("include") + "/Python.h"))
PYTHON ?= $(shell for p in /usr/bin/python3 python3 python3.11 python3.12; do \
	$$p -c '$(USABLE)' 2>/dev/null && echo $$p && break; done)
NEW_VENV = $(or $(PYTHON),$(error Python 3.11 or later is needed, with venv and its headers; \
	on Debian: apt-get install python3-venv python3-dev gcc; on RHEL 9: dnf install python3.11-devel gcc)) \
	-m venv --system-site-packages

VENV := .venv
BIN := $(VENV)/bin
C_SOURCES := $(wildcard phcsyncd/native/*.[ch] phcsyncd/native/*/*.[ch])

# What the tests and benchmarks use, by Debian 12's names.
PACKAGES := gcc g++ make git pkg-config python3-venv python3-dev python3-pyverbs ibverbs-providers \
	libibverbs-dev prometheus tshark tcpdump gcc-aarch64-linux-gnu libc6-dev-arm64-cross \
	qemu-user qemu-system-x86 mmdebstrap debian-archive-keyring systemd-container buildah \
	busybox-static cpio kmod e2fsprogs xz-utils zstd debhelper libzstd-dev golang-go rustc man-db \
	iproute2 rpm rpmlint gnupg2 bzip2 chromium tzdata dbus-daemon

.PHONY: run test test-least test-slow coverage test-system test-release format lint bench bytecode deps \
	dashboard library install install-files install-package-files uninstall sdist deb deb12 deb13 rpm wheels clean

run: $(VENV)/.run
	$(BIN)/phcsyncd run $(ARGS) \
		--runtime-dir "$${PHCSYNCD_RUNTIME_DIR:-build/run}" --state-dir "$${PHCSYNCD_STATE_DIR:-build/state}"

# The daemon's tests mostly wait, so more workers run than there are cores, each on whole files.
SIDE_BY_SIDE := --numprocesses 8 --dist loadfile --no-loadscope-reorder

# With COVERAGE=1, the same run also records what `make coverage` reports.
test: bytecode
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	$(BIN)/pytest -m "not (slow or alone or release)" $(SIDE_BY_SIDE) $(if $(COVERAGE),--cov --cov-report=)
endif

# The tests that use the dependencies most, with each at the least version that pyproject.toml allows.
LEAST := build/least
LEAST_TESTS := $(addprefix tests/cli/test_,$(addsuffix .py,table_formats lossless_tables outputs compression latency config basic_commands)) \
	tests/daemon/test_metrics.py tests/unit/test_data_frames.py tests/unit/test_text_encodings.py \
	tests/unit/test_align_tables.py tests/simulation/test_align.py

test-least: bytecode $(LEAST)/.installed
	$(LEAST)/bin/pytest -m "not (slow or alone or release)" --numprocesses 3 --dist loadfile $(or $(ARGS),$(LEAST_TESTS))

# This venv sees no system package, and takes the module, as it is already built, from this tree.
$(LEAST)/.installed: pyproject.toml packages/least_versions.py | $(VENV)/.dev
	$(BIN)/python -m venv --clear $(LEAST)
	$(BIN)/python packages/least_versions.py > $(LEAST)/pins.txt
	$(LEAST)/bin/pip install --quiet --no-compile --only-binary :all: --requirement $(LEAST)/pins.txt \
		duckdb hypothesis pandas polars pytest pytest-timeout pytest-xdist pyyaml
	echo "$(CURDIR)" > "$$(echo $(LEAST)/lib/python*/site-packages)/phcsyncd.pth"
	touch $@

test-slow: bytecode
	$(BIN)/pytest -m "slow and not alone" --numprocesses 3 --dist worksteal
	$(BIN)/pytest -m alone

# Only the `wait` command uses readiness.py, and commands run in forks, which are not measured.
coverage: $(VENV)/.dev
	@test -e .coverage || { echo 'There is no coverage data; run `make test COVERAGE=1` first.' >&2; exit 1; }
	$(BIN)/coverage report --fail-under 95 --include 'phcsyncd/model/*'
	$(BIN)/coverage report --fail-under 95 --include 'phcsyncd/reader/*' --omit '*/readiness.py'

test-system: deps $(VENV)/.dev
	$(BIN)/pytest tests/system -m "not release" $(ARGS)

# The mutants, the packages, the image and Kubernetes, which few changes can affect.
test-release: deps bytecode
	$(BIN)/pytest -m release --numprocesses 2 --dist worksteal $(ARGS)
	$(BIN)/pytest tests/system -m release $(ARGS)

format: $(VENV)/.dev
	$(BIN)/ruff check --quiet --fix-only .
	$(BIN)/ruff format --quiet .

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

dashboard: $(VENV)/.dev
	$(BIN)/python packages/grafana_dashboard.py config/grafana-dashboard.json

bench: bytecode
	$(BIN)/python -m benchmarks $(ARGS)

# An install has compiled bytecode. Without it, each command and test worker would compile anew.
unexport PYTHONDONTWRITEBYTECODE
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
	touch $@ $(VENV)/.run $(VENV)/.packaging

$(VENV)/.packaging: pyproject.toml setup.py $(C_SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[packaging]'
	touch $@ $(VENV)/.run

CFLAGS ?= -O3
LIBRARY := build/library/libphcsync.so.1
VERSION := $(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' phcsyncd/__init__.py)

# pkg-config FILE-NAME, DESCRIPTION, INCLUDE-DIR, LIBRARY-DIR. With no library, it is the header alone.
pkg-config = printf '%s\n' 'prefix=$(PREFIX)' '' 'Name: $1' 'Description: $2' 'Version: $(VERSION)' \
	'Cflags: -I$3$(if $4, -DPHCSYNC_SHARED)' $(if $4,'Libs: -L$4 -lphcsync')

# For use from the source tree, with PKG_CONFIG_PATH and LD_LIBRARY_PATH at build/library.
library: $(LIBRARY)
	ln -sf $(<F) $(<D)/libphcsync.so
	$(call pkg-config,libphcsync,Reader for phcsyncd,$(CURDIR)/phcsyncd/native/include,$(abspath $(<D))) \
		> $(<D)/libphcsync.pc

$(LIBRARY): $(wildcard phcsyncd/native/library/* phcsyncd/native/include/*.h phcsyncd/native/include/phcsync/*.h)
	mkdir -p $(@D)
	$(CC) -std=gnu11 -Wall $(CPPFLAGS) $(CFLAGS) -fPIC -fno-semantic-interposition -shared $(LDFLAGS) \
		-Wl,-soname,$(@F),--version-script,phcsyncd/native/library/exports.map,--no-undefined \
		-Iphcsyncd/native/include phcsyncd/native/library/library.c -o $@

ROOT := $(DESTDIR)$(PREFIX)
LIBDIR := $(PREFIX)/lib
# A Python that has this phcsyncd, to ask for its completion and its man pages.
INSTALLED := $(ROOT)/lib/phcsyncd/bin/python
COMPLETIONS := bash:bash-completion/completions/phcsyncd zsh:zsh/site-functions/_phcsyncd \
	fish:fish/vendor_completions.d/phcsyncd.fish
# Each file of systemd/, and where under PREFIX it goes.
FILES := phcsyncd.service:lib/systemd/system/phcsyncd.service \
	phcsyncd.socket:lib/systemd/system/phcsyncd.socket \
	phcsyncd.sysusers:lib/sysusers.d/phcsyncd.conf phcsyncd.tmpfiles:lib/tmpfiles.d/phcsyncd.conf \
	70-phcsyncd.rules:lib/udev/rules.d/70-phcsyncd.rules

install:
	umask 022 && $(NEW_VENV) "$(ROOT)/lib/phcsyncd"
	umask 022 && "$(INSTALLED)" -m pip install --quiet --ignore-installed .
	printf '#!%s -P\nfrom phcsyncd.cli import main\n\nmain()\n' '$(PREFIX)/lib/phcsyncd/bin/python' | \
		install -D -m755 /dev/stdin "$(ROOT)/bin/phcsyncd"
	$(MAKE) --no-print-directory install-files
	test -e "$(DESTDIR)$(SYSCONFDIR)/phcsyncd.toml" || \
		install -D -m644 config/phcsyncd.toml "$(DESTDIR)$(SYSCONFDIR)/phcsyncd.toml"

# What the packages have in common with `make install`.
install-files: $(LIBRARY)
	install -D -m644 phcsyncd/native/include/phcsync.h "$(ROOT)/include/phcsync.h"
	install -D -m644 -t "$(ROOT)/include/phcsync" phcsyncd/native/include/phcsync/*.h
	install -D -m644 $< "$(DESTDIR)$(LIBDIR)/$(<F)"
	ln -sf $(<F) "$(DESTDIR)$(LIBDIR)/libphcsync.so"
	$(call pkg-config,phcsync,Header-only reader for phcsyncd,$${prefix}/include) | \
		install -D -m644 /dev/stdin "$(ROOT)/share/pkgconfig/phcsync.pc"
	$(call pkg-config,libphcsync,Reader for phcsyncd,$${prefix}/include,$(LIBDIR)) | \
		install -D -m644 /dev/stdin "$(DESTDIR)$(LIBDIR)/pkgconfig/libphcsync.pc"
	set -e; for pair in $(FILES); do \
		sed 's|/usr/local/|$(PREFIX)/|; s|/etc/phcsyncd.toml|$(SYSCONFDIR)/phcsyncd.toml|' "systemd/$${pair%:*}" | \
		install -D -m644 /dev/stdin "$(ROOT)/$${pair#*:}"; done
	set -e; for pair in $(COMPLETIONS); do \
		_PHCSYNCD_COMPLETE=$${pair%:*}_source "$(INSTALLED)" -P -m phcsyncd | \
		install -D -m644 /dev/stdin "$(ROOT)/share/$${pair#*:}"; done
	umask 022 && "$(INSTALLED)" packages/man_pages.py "$(ROOT)/share/man"

# What the Debian and RPM packages have in common, but for the Python code: see packages/bundle.sh.
install-package-files: install-files
	install -D -m644 -t "$(ROOT)/share/phcsyncd" config/*
	install -m755 -t "$(ROOT)/share/phcsyncd" packages/take-over.sh

# The history stays, and so does a config that was edited, or that a package now uses.
uninstall:
	rm -rf "$(ROOT)/lib/phcsyncd" "$(ROOT)/include/phcsync"
	rm -f "$(ROOT)/bin/phcsyncd" "$(ROOT)/include/phcsync.h" "$(ROOT)/share/pkgconfig/phcsync.pc" \
		"$(DESTDIR)$(LIBDIR)"/libphcsync.so* "$(DESTDIR)$(LIBDIR)/pkgconfig/libphcsync.pc" \
		"$(ROOT)"/share/man/man1/phcsyncd*.1 "$(ROOT)/share/man/man5/phcsyncd.toml.5"
	for pair in $(FILES); do rm -f "$(ROOT)/$${pair#*:}"; done
	for pair in $(COMPLETIONS); do rm -f "$(ROOT)/share/$${pair#*:}"; done
	test -e "$(DESTDIR)/usr/share/phcsyncd/phcsyncd.toml" || \
		! cmp -s config/phcsyncd.toml "$(DESTDIR)$(SYSCONFDIR)/phcsyncd.toml" || \
		rm "$(DESTDIR)$(SYSCONFDIR)/phcsyncd.toml"

DIST := dist
SDIST := $(DIST)/phcsyncd-$(VERSION).tar.gz

# Every package is built from it, so nothing stale in this tree gets into one.
sdist: $(VENV)/.packaging
	$(BIN)/python -m build --sdist --outdir "$(DIST)"

deb: deb12 deb13

deb12 deb13: deb%: sdist
	packages/build-deb.sh $(BIN)/python "$(SDIST)" $*

rpm: sdist
	packages/build-rpm.sh $(BIN)/python "$(SDIST)"

wheels: sdist
	packages/build-wheels.sh $(BIN)/python "$(SDIST)"

clean:
	rm -rf $(VENV) build dist *.egg-info phcsyncd/native/*.so phcsyncd/native/*/*.so
