#!/bin/sh
# An image's size, and the time from init to a running node. `./dev bench-image [BOOTS]` runs this.
set -eu

boots=${1:-5}
HEARTH_CONFIG_DIR=$(mktemp -d)
export HEARTH_CONFIG_DIR
trap 'ctl dev down --purge >/dev/null; rm -rf "$HEARTH_CONFIG_DIR"' EXIT
trap 'exit 1' INT TERM
console=$HEARTH_CONFIG_DIR/dev/machines/node-1/console.log

ctl image build --out "$HEARTH_CONFIG_DIR/hearth.img" 2>/dev/null | grep '^System'
du --block-size=1 "$HEARTH_CONFIG_DIR/hearth.img" |
    awk '{ printf "Image:   %.1f MB that are not holes\n", $1 / 1e6 }'

# Both ends are read from the guest's own clock, in seconds since its kernel started.
boot() {
    ctl dev up --vm --nodes 1 >/dev/null 2>&1
    for _ in $(seq 300); do
        if grep -aq 's after the kernel' "$console"; then break; fi
        sleep 1
    done
    awk '/hearth: init starts/ { sub(/.*\[ */, ""); init = $0 + 0 }
        /s after the kernel/ { printf "%.1f\n", $(NF - 4) - init }' "$console"
    ctl dev down >/dev/null
    : >"$console"
}

echo "First boot, which makes the volume and the cluster: $(boot) s"
for _ in $(seq "$boots"); do boot; done | sort -n | awk '
    { times[NR] = $1 }
    END { printf "Later boots: %s s, the median of %d (%s to %s)\n", times[int((NR + 1) / 2)], NR, times[1], times[NR] }'
