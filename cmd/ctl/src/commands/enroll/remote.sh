#!/bin/sh
# What `ctl enroll` runs on a machine, as root. It appends a call of one of the steps below, with quoted
# arguments. A step's results are lines of "hearth: KEY VALUE". Anything secret comes on standard input.
set -eu
umask 022
export LC_ALL=C PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
cd /

own_program=/usr/local/bin/hearthd
own_unit=/etc/systemd/system/hearthd.service
settings=/etc/default/hearthd
# In systemd's order of precedence.
unit_dirs="/etc/systemd/system.control /run/systemd/system.control /etc/systemd/system /run/systemd/system
    /usr/local/lib/systemd/system /usr/lib/systemd/system /lib/systemd/system"
# There from before a change until the daemon has been started with it.
stale=/run/hearthd.stale

staged=
trap 'rm -f "$staged"' EXIT
trap 'exit 1' HUP INT PIPE TERM

say() {
    printf 'hearth: %s %s\n' "$1" "$2"
}

fail() {
    printf '%s\n' "$1" >&2
    exit 1
}

# with PROGRAM HAS_UNIT KEY=VALUE... STEP...: runs a step for this hearthd, with the variables that it has as a daemon.
with() {
    program=$1 has_unit=$2 daemon_path=$PATH daemon_libraries=
    shift 2
    while :; do
        case $1 in
        PATH=*) daemon_path=${1#*=} ;;
        LD_LIBRARY_PATH=*) daemon_libraries=${1#*=} ;;
        *=*) export "${1?}" ;;
        *) break ;;
        esac
        shift
    done
    "$@"
}

as_daemon() {
    PATH=$daemon_path LD_LIBRARY_PATH=$daemon_libraries "$@"
}

is_packaged() {
    for query in "dpkg-query --search" "rpm --query --file" "pacman --query --owns" "apk info --who-owns"; do
        if $query "$1" >/dev/null 2>&1; then return 0; fi
    done
    return 1
}

digest() {
    sha256sum <"$1" | cut -d ' ' -f 1
}

# The name is fixed, so that the next run clears away what a power cut leaves.
stage() {
    mkdir -p "${1%/*}"
    staged=${1%/*}/.hearth-tmp-${1##*/}
    rm -f "$staged"
}

# Puts the staged file in this place, unless the same is there.
commit() {
    if [ ! -e "$1" ] || [ "$(digest "$1")" != "$(digest "$staged")" ]; then
        sync "$staged"
        [ "$has_unit" = false ] || : >"$stale"
        mv -f "$staged" "$1"
        sync "${1%/*}"
        say changed "$1"
    fi
    rm -f "$staged"
}

# show PATH...: the first 64 KiB and one byte of each file that exists, in hex. ctl reads them; no shell does.
show() {
    for file; do
        [ -e "$file" ] || continue
        [ ! -d "$file" ] || fail "$file is a directory"
        say file "$(head -c 65537 <"$file" | od -A n -v -t x1 | tr -d ' \n') $file"
    done
    say shown all
}

# survey: what is here already, and whose it is. It changes nothing.
survey() {
    say surveyed yes
    for path in "$own_program" "$own_unit"; do
        if [ -L "$path" ] || { [ -e "$path" ] && is_packaged "$path"; }; then say foreign "$path"; fi
    done
    for dir in /usr/local/sbin /usr/local/bin /usr/sbin /usr/bin /sbin /bin; do
        if [ -e "$dir/hearthd" ] && is_packaged "$dir/hearthd"; then
            say packaged "$dir/hearthd"
            if [ -e "$own_program" ] && [ "$(readlink -f "$own_program")" != "$(readlink -f "$dir/hearthd")" ]; then
                say shadowed yes
            fi
            break
        fi
    done
    set -- "$settings"
    if [ -d /run/systemd/system ]; then
        say systemd "$(systemctl --version | awk '{ print $2; exit }')"
        for dir in $unit_dirs; do
            set -- "$@" "$dir/hearthd.service" "$dir"/hearthd.service.d/*.conf "$dir"/service.d/*.conf
        done
    fi
    show "$@"
}

# check LIBRARIES: changes nothing.
check() {
    libraries=$1
    say system "$(uname -s)"
    say architecture "$(uname -m)"
    say name "$(uname -n)"
    say time "$(date +%s)"
    say listen "${HEARTH_ADVERTISE:-${HEARTH_LISTEN:-}}"
    [ ! -x "$program" ] || say installed "$(digest "$program")"
    say etcd "$(as_daemon "${HEARTH_ETCD:-etcd}" --version 2>/dev/null | sed -n 's/^etcd Version: //p')"
    tpm=${HEARTH_TPM:-auto}
    if [ "$tpm" = auto ]; then
        if [ -e /dev/tpmrm0 ]; then tpm=/dev/tpmrm0; else tpm=none; fi
    fi
    say tpm "$tpm"
    case $tpm in
    /* | device*) libraries="$libraries libtss2-tcti-device.so.0" ;;
    swtpm*) libraries="$libraries libtss2-tcti-swtpm.so.0" ;;
    esac
    # Without ldconfig, as with musl, running the program is the only check.
    known=$(ldconfig -p 2>/dev/null) || return 0
    for library in $libraries; do
        case $known in
        *"/$library"*) ;;
        *) say missing "$library" ;;
        esac
    done
}

# identify [PROGRAM]: has it make its join key, or show the one that it has.
identify() {
    identity=$(as_daemon "${1:-$program}" join-key -o json)
    say identity "$(printf %s "$identity" | tr -d '\n')"
}

# upload DIGEST PIN...: the program is on standard input. That of a node whose cluster has none of the PINs is
# left as it is.
upload() {
    stage "$program"
    cat >"$staged"
    [ "$(digest "$staged")" = "$1" ] || fail "hearthd did not arrive whole"
    chmod 755 "$staged"
    as_daemon "$staged" --version >/dev/null || fail "this build of hearthd does not run there; give another with --hearthd"
    identify "$staged"
    shift
    for sign in '"state": "blank"' "$@"; do
        case $identity in
        *"$sign"*)
            commit "$program"
            return
            ;;
        esac
    done
}

# save_settings OLD_DIGEST DIGEST: the file is on standard input. It keeps its owner and its mode, and a link stays one.
save_settings() {
    mkdir -p "${settings%/*}"
    file=$(readlink -f "$settings") || fail "$settings is a link into a directory that is not there"
    stage "$file"
    if [ -e "$file" ]; then cp -p "$file" "$staged"; else : >"$staged"; fi
    [ "$(digest "$staged")" = "$1" ] || fail "$settings has just been changed by something else; repeat the command"
    cat >"$staged"
    [ "$(digest "$staged")" = "$2" ] || fail "the settings did not arrive whole"
    commit "$file"
}

# start UNIT TIMEOUT: the node file is on standard input, unless the node needs none. UNIT is empty if the
# machine has one of its own.
start() {
    node_file=$(cat)
    if [ -n "$node_file" ]; then
        umask 077
        boot=${HEARTH_STATE_DIR:-/var/lib/hearth}/boot
        stage "$boot/node.toml"
        printf '%s\n' "$node_file" >"$staged"
        commit "$boot/node.toml"
        umask 022
    fi
    if [ -d /run/systemd/system ]; then
        if [ -n "$1" ]; then
            stage "$own_unit"
            printf %s "$1" >"$staged"
            commit "$own_unit"
        fi
        systemctl daemon-reload
        systemctl --quiet enable hearthd.service
        if [ -e "$stale" ] || ! systemctl --quiet is-active hearthd.service; then
            systemctl restart hearthd.service ||
                fail "hearthd does not start: $(journalctl --unit hearthd --lines 5 --output cat 2>&1)"
            rm -f "$stale"
            say changed hearthd.service
        fi
    elif ! as_daemon "$program" status >/dev/null 2>&1; then
        say unsupervised "$program"
        return 0
    fi
    as_daemon "$program" status --wait running --timeout "$2" >/dev/null
}
