#!/bin/bash
# The RUSTC_WRAPPER of the eBPF build. Cargo's `-C metadata` ends up in symbol names, and depends on
# where the source of `core` is installed. The package's name and version do its job on any machine.
if [[ " $* " == *" --target bpfel-unknown-none "* ]]; then
    exec "${@/#metadata=*/metadata=$CARGO_PKG_NAME-$CARGO_PKG_VERSION}"
fi
exec "$@"
