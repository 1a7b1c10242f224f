#!/bin/sh
# What `./dev up --kubernetes` and `./dev down` run, as root.
#   up DIR PROGRAMS BUNDLE KUBECTL    three machines that run Kubernetes, on a network that reaches nothing else
#   down DIR                          ends them, and removes DIR
# Only a program inside that network reaches the cluster, so DIR/bin has a ctl and a kubectl that enter it.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
dir=$2
group=hearth-demo-$(printf %s "$dir" | cksum | cut -d ' ' -f 1)

quote() { printf "'%s'" "$(printf %s "$1" | sed "s/'/'\\\\''/g")"; }

# The process that holds the namespaces, if it is still the one that was started.
holder() {
    pid=$(cat "$dir/pid" 2>/dev/null) && grep -qaF "$dir" "/proc/$pid/cmdline" 2>/dev/null && echo "$pid"
}

down() {
    if pid=$(holder); then kill -KILL "$pid"; fi
    # A group goes only when its last process has.
    for _ in $(seq 100); do
        find /sys/fs/cgroup -depth -type d -path "*/$group-*" -exec rmdir {} + 2>/dev/null && break
        sleep 0.1
    done
    rm -rf "$dir"
}

# Writes a script that runs a program inside the network, as whoever calls it.
wrap() {
    cat >"$dir/bin/$1" <<END
#!/bin/sh
dir=$(quote "$dir")
set -- env HOME="\$HOME" HEARTH_CONFIG_DIR="\$dir/owner" KUBECONFIG="\${KUBECONFIG:-\$dir/owner/kubeconfig}" $(quote "$2") "\$@"
[ "\$(id -u)" != 0 ] || exec nsenter --net=/proc/$pid/ns/net "\$@"
exec sudo nsenter --net=/proc/$pid/ns/net --setuid "\$(id -u)" --setgid "\$(id -g)" "\$@"
END
    chmod 755 "$dir/bin/$1"
}

# Runs inside the namespaces, as their first process. Each machine starts once it has a node file.
machines() {
    mount -t tmpfs tmpfs /run
    ip link set lo up
    ip link add switch type bridge
    ip address add 10.9.0.1/24 dev switch
    ip link set switch up
    touch "$dir/ready"
    for number in 1 2 3; do
        node=$dir/node-$number
        until [ -e "$node/node.toml" ]; do sleep 0.1; done
        HEARTH_SANDBOX=$group-$number sh "$here/src/sandbox.sh" "$node" "10.9.0.1$number" "$1/hearthd" run \
            --state-dir state --config node.toml --tpm none --name "node-$number" >"$node/hearthd.log" 2>&1 &
    done
    wait
}

up() {
    down
    mkdir -p "$dir/bin" "$dir/owner" "$dir/node-1" "$dir/node-2" "$dir/node-3"
    cd "$dir"
    setsid unshare --net --mount --pid --fork --kill-child --mount-proc "$here/${0##*/}" machines "$dir" "$1" </dev/null >log 2>&1 &
    pid=$!
    echo "$pid" >pid
    until [ -e ready ]; do
        kill -0 "$pid" || { cat log >&2 && exit 1; }
        sleep 0.1
    done
    wrap ctl "$1/ctl"
    wrap kubectl "$3"

    echo "Starting three nodes in $dir" >&2
    umoci init --layout images
    umoci new --image images:busybox
    mkdir -p root/bin
    cp /bin/busybox root/bin
    for name in $(/bin/busybox --list); do [ -e "root/bin/$name" ] || ln -s busybox "root/bin/$name"; done
    umoci insert --image images:busybox root / >/dev/null
    {
        bin/ctl init --role kubernetes-worker --out node-1/node.toml
        bin/ctl takeownership --endpoint 10.9.0.11
        bin/ctl token create --auto-approve --role kubernetes-worker --out node-2/node.toml
        bin/ctl token create --auto-approve --role kubernetes-worker --out node-3/node.toml
        bin/ctl artifact push kubernetes "$2"
        bin/ctl artifact push busybox:1 images
        bin/ctl kubernetes enable kubernetes
        bin/ctl kubernetes import-image busybox:1
        bin/ctl kubernetes wait --nodes 3
        bin/ctl kubernetes kubeconfig --out owner/kubeconfig
    } >>log 2>&1
    bin/ctl kubernetes status
    chown -R "${SUDO_UID:-0}:${SUDO_GID:-0}" owner
    printf '\nThe cluster is yours. Try:\n\n  export PATH=%s:"$%s"\n  kubectl get nodes\n  ./dev down\n' "$(quote "$dir/bin")" PATH >&2
}

case $1 in
up)
    trap '[ $? = 0 ] || tail -n 5 "$dir/log" >&2' EXIT
    up "$3" "$4" "$5"
    ;;
down)
    down
    echo "The demo cluster with Kubernetes is removed." >&2
    ;;
machines) machines "$3" ;;
esac
