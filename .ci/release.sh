#!/bin/sh
# Builds the last release from the project's own history, and compares this checkout with it.
set -eu

RELEASE=0154eda97080e7cde7aa6ce4428fb358f199e070
SEMVER_CHECKS=0.51.0

root=$(cd "$(dirname "$0")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/hearth
release=$cache/release-$RELEASE

# Makes a directory by a function that fills the one it is given, unless it is there. It appears whole or
# not at all, and every checkout on this machine shares it.
cached() (
    [ ! -e "$1" ] || return 0
    mkdir -p "$(dirname "$1")"
    exec 9>"$1.lock"
    flock 9
    [ ! -e "$1" ] || return 0
    rm -rf "$1.new"
    mkdir "$1.new"
    "$2" "$1.new" >&2
    mv "$1.new" "$1"
)

unpack_source() {
    if ! git -C "$root" cat-file -e "$RELEASE^{commit}" 2>/dev/null; then
        echo "The tests need the released commit $RELEASE, and this checkout's history does not have it."
        echo "Use a git clone; in a shallow one, run: git fetch --unshallow"
        exit 1
    fi
    git -C "$root" archive --output "$1/source.tar" "$RELEASE"
    tar -xf "$1/source.tar" -C "$1"
    rm "$1/source.tar"
}

target_directory() {
    cargo metadata --no-deps --format-version 1 | sed 's/.*"target_directory":"\([^"]*\)".*/\1/'
}

# Enters the release's source, to build in this directory. The build starts from a copy of the checkout's,
# less the project's own crates: cargo tells two versions of those apart only by their files' times.
enter_release() {
    own=$(cd "$root" && target_directory)
    mkdir -p "$1/debug"
    for part in .fingerprint build deps; do
        [ ! -e "$own/debug/$part" ] || cp -a --reflink=auto "$own/debug/$part" "$1/debug"
    done
    export CARGO_TARGET_DIR="$1" CARGO_INCREMENTAL=0
    cd "$release/source"
    cargo clean --quiet --locked --workspace
}

build_programs() {
    echo "Building the release $RELEASE, once for this machine."
    enter_release "$1/target"
    # An example turns on the same features of the dependencies as the tests do, so none is built again.
    cargo build --locked --workspace --bin hearthd --bin ctl --examples
    cp "$1/target/debug/hearthd" "$1/target/debug/ctl" "$1"
    rm -rf "$1/target"
}

# Writes the public names of each library of the current directory's workspace, as JSON, to this directory.
list_public_names() {
    docs=$(target_directory)/doc
    rm -f "$docs"/*.json
    RUSTDOC=$root/.ci/rustdoc-json.sh cargo doc --quiet --locked --workspace --lib --no-deps
    mv "$docs"/*.json "$1"
}

list_released_names() {
    enter_release "$1/target"
    list_public_names "$1"
    rm -rf "$1/target"
}

# It is in no registry as a program. Optimising it would take longer than it saves.
build_semver_checks() {
    CARGO_PROFILE_DEV_DEBUG=false cargo install --debug --locked --root "$1" "cargo-semver-checks@$SEMVER_CHECKS"
}

compare_libraries() {
    checker=$cache/semver-checks-$SEMVER_CHECKS
    # The JSON differs between versions of Rust.
    old=$release/names-$(rustc --version | cut -d ' ' -f 2)
    new=$(mktemp -d)
    trap 'rm -rf "$new"' EXIT
    cd "$root"
    cached "$checker" build_semver_checks
    list_public_names "$new"
    cached "$old" list_released_names
    failed=0
    for file in "$old"/*.json; do
        name=${file##*/}
        report=$("$checker/bin/cargo-semver-checks" semver-checks --color never --release-type minor \
            --baseline-rustdoc "$file" --current-rustdoc "$new/$name" 2>&1) && continue
        # A generated message may gain fields, as the released crate says.
        breaks=$(echo "$report" | sed -n 's/^--- failure \([a-z_]*\):.*/\1/p')
        [ "$name $breaks" != "hearth_proto.json constructible_struct_adds_field" ] || continue
        printf '%s\n' "${name%.json} breaks its released interface:" "$report" >&2
        failed=1
    done
    return $failed
}

cached "$release/source" unpack_source
case ${1:-} in
build)
    cached "$release/bin" build_programs
    echo "$release"
    ;;
api) "$root/dev" buf breaking "$root/proto" --against "$release/source/proto" ;;
libraries) compare_libraries ;;
*)
    echo "usage: .ci/release.sh build | api | libraries" >&2
    exit 2
    ;;
esac
