#!/bin/sh
# What `ctl enroll` runs on a machine, as root. It appends a call of one of the steps below, with quoted
# arguments. A step's results are lines of "hearth: KEY VALUE". Anything secret comes on standard input.
set -eu
umask 022
export LC_ALL=C PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
cd /

program=/usr/local/bin/hearthd
settings=/etc/default/hearthd
unit=/etc/systemd/system/hearthd.service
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

# Takes the machine's settings, and then these, each a KEY=VALUE.
use_settings() {
    set -a
    # shellcheck source=/dev/null
    [ ! -e "$settings" ] || . "$settings"
    set +a
    for setting; do
        export "${setting?}"
    done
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
        [ ! -e "$unit" ] || : >"$stale"
        mv -f "$staged" "$1"
        sync "${1%/*}"
        say changed "$1"
    fi
    rm -f "$staged"
}

# check LIBRARIES SETTING...: changes nothing.
check() {
    libraries=$1
    shift
    use_settings "$@"
    say system "$(uname -s)"
    say architecture "$(uname -m)"
    say name "$(uname -n)"
    say time "$(date +%s)"
    say listen "${HEARTH_ADVERTISE:-${HEARTH_LISTEN:-}}"
    [ ! -x "$program" ] || say installed "$(digest "$program")"
    say etcd "$("${HEARTH_ETCD:-etcd}" --version 2>/dev/null | sed -n 's/^etcd Version: //p')"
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

# upload DIGEST PIN SETTING...: the program is on standard input, unless it is installed already. That of
# a node whose cluster does not have PIN is left as it is.
upload() {
    wanted=$1 pin=$2
    shift 2
    use_settings "$@"
    stage "$program"
    cat >"$staged"
    candidate=$staged
    [ -s "$staged" ] || candidate=$program
    [ "$(digest "$candidate")" = "$wanted" ] || fail "hearthd did not arrive whole"
    chmod 755 "$staged"
    "$candidate" --version >/dev/null || fail "this build of hearthd does not run there; give another with --hearthd"
    identity=$("$candidate" join-key -o json)
    say identity "$(printf %s "$identity" | tr -d '\n')"
    case $identity in
    *"$pin"* | *'"state": "blank"'*) ;;
    *) return 0 ;;
    esac
    [ "$candidate" = "$program" ] || commit "$program"
    [ $# -gt 0 ] || return 0
    stage "$settings"
    {
        [ ! -e "$settings" ] || awk -v keys=" $(for setting; do printf '%s ' "${setting%%=*}"; done)" \
            -F = '!index(keys, " " $1 " ")' "$settings"
        # In double quotes, the shell and systemd give a meaning to the same four characters.
        for setting; do
            printf '%s="%s"\n' "${setting%%=*}" "$(printf %s "${setting#*=}" | sed 's/["$`\\]/\\&/g')"
        done
    } >"$staged"
    commit "$settings"
}

# start UNIT TIMEOUT: the node file is on standard input, unless the node needs none.
start() {
    use_settings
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
        stage "$unit"
        printf %s "$1" >"$staged"
        commit "$unit"
        systemctl daemon-reload
        systemctl --quiet enable hearthd.service
        if [ -e "$stale" ] || ! systemctl --quiet is-active hearthd.service; then
            systemctl restart hearthd.service ||
                fail "hearthd does not start: $(journalctl --unit hearthd --lines 5 --output cat 2>&1)"
            rm -f "$stale"
            say changed hearthd.service
        fi
    elif ! "$program" status >/dev/null 2>&1; then
        say unsupervised "$program"
        return 0
    fi
    "$program" status --wait running --timeout "$2" >/dev/null
}
