#!/bin/sh
# guided.sh has Cargo run this in place of rustc, for the workspace's own crates. It adds what libFuzzer needs.
set -eu

case " $* " in
*" --crate-name ___ "* | *" -vV "* | *" --crate-name build_script_"* | *" --crate-type proc-macro "*) exec "$@" ;;
*" --test "*" --extern hearth_fuzz="*)
    # The interceptors show libFuzzer the strings that a parser compares its input with.
    set -- "$@" -Clink-arg="$HEARTH_LIBFUZZER" -Clink-arg=-Wl,--whole-archive -Clink-arg="$HEARTH_INTERCEPTORS" \
        -Clink-arg=-Wl,--no-whole-archive -Clink-arg=-lstdc++ -Clink-arg=-lm -Clink-arg=-lc
    ;;
*" --test "*)
    # This crate has no fuzz test, so an empty one takes its place. Leaving its package out of the build would
    # change the features of the dependencies, and Cargo would build those again.
    for argument; do
        shift
        case $argument in *.rs) argument=/dev/null ;; esac
        set -- "$@" "$argument"
    done
    exec "$@"
    ;;
*" --crate-name hearth_fuzz "*) exec "$@" --cfg fuzzing ;;
esac
exec "$@" -Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=3 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares
