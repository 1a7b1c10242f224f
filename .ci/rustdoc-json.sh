#!/bin/sh
# rustdoc, writing the JSON that cargo-semver-checks reads. That format is unstable. Given to cargo itself,
# the variable that allows it would have the dependencies built again.
RUSTC_BOOTSTRAP=1 exec rustdoc "$@" -Z unstable-options --output-format json \
    --document-private-items --document-hidden-items --cap-lints allow
