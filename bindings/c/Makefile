# Builds the C library, and installs it with its header and pkg-config file.
#
#   make -C bindings/c
#   make -C bindings/c install PREFIX=$HOME/.local

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
PROFILE ?= library
BUILT ?= $(or $(CARGO_TARGET_DIR),../../target)/$(PROFILE:dev=debug)
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' ../../Cargo.toml)

.PHONY: all install

all $(BUILT)/librankrun.so:
	cargo build --locked --package rankrun-c --profile $(PROFILE)

# It builds only what is missing, since root seldom has cargo.
install: $(BUILT)/librankrun.so
	install -D -m 644 include/rankrun.h "$(DESTDIR)$(PREFIX)/include/rankrun.h"
	install -D -m 644 "$(BUILT)/librankrun.a" "$(DESTDIR)$(LIBDIR)/librankrun.a"
	install -m 755 "$(BUILT)/librankrun.so" "$(DESTDIR)$(LIBDIR)/librankrun.so.0"
	ln -sf librankrun.so.0 "$(DESTDIR)$(LIBDIR)/librankrun.so"
	sed -e 's|@PREFIX@|$(PREFIX)|' -e 's|@LIBDIR@|$(LIBDIR:$(PREFIX)/%=$${prefix}/%)|' -e 's|@VERSION@|$(VERSION)|' \
		rankrun.pc.in | install -D -m 644 /dev/stdin "$(DESTDIR)$(LIBDIR)/pkgconfig/rankrun.pc"
