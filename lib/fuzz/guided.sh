#!/bin/sh
# Runs the fuzz tests under libFuzzer, each in rounds until a round reaches no new code. `./dev fuzz [FILTER]` calls it.
set -eu

export HEARTH_FUZZ_SECONDS="${HEARTH_FUZZ_SECONDS:-30}"
MAX_ROUNDS=${HEARTH_FUZZ_ROUNDS:-20}
JOBS=${HEARTH_FUZZ_JOBS:-2}

# Prints the paths of the test programs.
build() {
    HEARTH_LIBFUZZER=${HEARTH_LIBFUZZER:-$(find /usr/lib/llvm-* -name "libclang_rt.fuzzer_no_main-$(uname -m).a" | sort | tail -n 1)}
    if [ ! -f "$HEARTH_LIBFUZZER" ]; then
        echo "There is no libFuzzer. Set HEARTH_LIBFUZZER to the path of LLVM's libclang_rt.fuzzer_no_main." >&2
        exit 1
    fi
    HEARTH_INTERCEPTORS=$(echo "$HEARTH_LIBFUZZER" | sed s/fuzzer_no_main/fuzzer_interceptors/)
    export HEARTH_LIBFUZZER HEARTH_INTERCEPTORS RUSTC_WORKSPACE_WRAPPER="$PWD/lib/fuzz/rustc.sh"
    messages=$(cargo test --locked --workspace --lib --bin ctl --test parsers --no-run \
        --message-format json-render-diagnostics) || exit
    printf '%s\n' "$messages" | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p'
}

# Prints a file as a Rust byte string.
byte_string() {
    od -An -v -tu1 "$1" | awk '
        BEGIN { printf "b\"" }
        { for (i = 1; i <= NF; i++) printf($i < 32 || $i > 126 || $i == 34 || $i == 92 ? "\\x%02x" : "%c", $i) }
        END { print "\"" }'
}

# run_target PROGRAM CRATE::TEST: prints its row of the table, and leaves a report in its directory if it fails.
run_target() {
    export HEARTH_FUZZ_DIR="$HEARTH_FUZZ_ROOT/$2"
    log=$HEARTH_FUZZ_DIR/log
    mkdir -p "$HEARTH_FUZZ_DIR"
    rm -f "$HEARTH_FUZZ_DIR/failure"
    rounds=0 executions=0 edges=0 outcome=growing
    while [ $outcome = growing ] && [ $rounds -lt "$MAX_ROUNDS" ]; do
        rounds=$((rounds + 1))
        "$1" --exact "${2#*::}" --nocapture >"$log" 2>&1 && grep -q '^#.*DONE' "$log" || outcome=FAILED
        # libFuzzer's lines start `#EXECUTIONS EVENT cov: EDGES`. The event INITED follows the corpus.
        read -r count before after <<EOF
$(awk '/^#[0-9]/ && $3 == "cov:" { count = substr($1, 2); after = $4; if ($2 == "INITED") before = $4 }
    END { printf "%.0f %d %d", count, before, after }' "$log")
EOF
        # A test that makes new keys has to find some edges again in each round, and that is not growth.
        if [ $outcome = growing ] && { [ "$after" -le "$before" ] || [ "$after" -le $edges ]; }; then
            outcome=stopped
        fi
        executions=$((executions + count)) edges=$((after > edges ? after : edges))
        echo "$2: round $rounds, $edges edges, $outcome" >&2
    done
    if [ $outcome = FAILED ]; then
        {
            printf '\n%s has failed. From %s:\n' "$2" "$log"
            grep -Ev '^(#[0-9]|INFO:|WARNING:|Dictionary:|running |$)|NEW_FUNC' "$log" | head -n 6 | cut -c 1-500
            [ ! -e "$HEARTH_FUZZ_DIR/failure" ] || printf 'The input was %s\n' "$(byte_string "$HEARTH_FUZZ_DIR/failure")"
        } >"$HEARTH_FUZZ_DIR/report"
    fi
    echo "$2 $rounds $executions $edges $outcome"
}

if [ "${1:-}" = --target ]; then
    run_target "$2" "$3"
    exit
fi

programs=$(build)
HEARTH_FUZZ_ROOT=$(cargo metadata --no-deps --format-version 1 | sed 's/.*"target_directory":"\([^"]*\)".*/\1/')/fuzz
export HEARTH_FUZZ_ROOT
mkdir -p "$HEARTH_FUZZ_ROOT"
rows=$(echo "$programs" | while read -r program; do
    crate=${program##*/}
    "$program" --list | sed -n "s/^\(\(.*::\)\?fuzz_[^:]*\): test$/${crate%-*}::\1/p" | grep -F -- "${1:-}" |
        while read -r target; do printf '%s\0' "$program" "$target"; done
done | xargs -0 -r -n 2 -P "$JOBS" "$0" --target | sort)
if [ -z "$rows" ]; then
    echo "No fuzz test has \"${1:-}\" in its name." >&2
    exit 2
fi

printf 'TARGET ROUNDS EXECUTIONS EDGES COVERAGE\n%s\n' "$rows" |
    awk '{ printf "%-76s %6s %11s %6s  %s\n", $1, $2, $3, $4, $5 }' | tee "$HEARTH_FUZZ_ROOT/table"
failed=$(echo "$rows" | awk '$5 == "FAILED" { print $1 }')
for target in $failed; do
    cat "$HEARTH_FUZZ_ROOT/$target/report"
done
[ -z "$failed" ]
