#!/bin/sh
# sandbox.sh DIR ADDRESS COMMAND...: a machine that can run a kubelet, at ADDRESS on the bridge `switch`. It has its
# own network, mounts, processes and control groups, and changes no setting of the real machine. COMMAND is started
# again whenever it ends. Killing this script is a power cut.
set -eu
dir=$1 address=$2
group=${HEARTH_SANDBOX:?}

# Each line has the options of a hierarchy, and this process's group in it. Version 2 counts only if it is alone.
hierarchies() {
    if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
        echo ": /"
    else
        sed -n 's/^[0-9]*:\([^:][^:]*\):/\1 /p' /proc/self/cgroup
    fi
}

case ${HEARTH_SANDBOX_STAGE:-outside} in
outside)
    hierarchies | while read -r options own; do
        name=${options#name=}
        parent=/sys/fs/cgroup/${name#:}$own
        mkdir -p "$parent/$group"
        case $options in *cpuset*) cp "$parent/cpuset.cpus" "$parent/cpuset.mems" "$parent/$group" ;; esac
        echo $$ >"$parent/$group/cgroup.procs"
    done
    port=port${address##*.}
    ip link delete "$port" 2>/dev/null || :
    ip netns delete "$port" 2>/dev/null || :
    ip netns add "$port"
    ip link add "$port" type veth peer name eth0 netns "$port"
    ip link set "$port" master switch up
    HEARTH_SANDBOX_STAGE=inside exec nsenter --net="/run/netns/$port" \
        unshare --mount --uts --ipc --cgroup --pid --fork --kill-child --mount-proc sh "$0" "$@"
    ;;
inside) shift 2 ;;
esac

ip link set lo up
ip address add "$address/24" dev eth0
ip link set eth0 up
ip route add default via "${address%.*}.1"

list=$(hierarchies)
mount -t sysfs sysfs /sys
if [ "$list" = ": /" ]; then
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    # A group that has processes cannot pass its controllers on.
    mkdir -p /sys/fs/cgroup/init
    while read -r pid; do echo "$pid" >/sys/fs/cgroup/init/cgroup.procs || :; done </sys/fs/cgroup/cgroup.procs
    sed 's/[^ ][^ ]*/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
else
    mount -t tmpfs tmpfs /sys/fs/cgroup
    echo "$list" | while read -r options _; do
        mkdir "/sys/fs/cgroup/${options#name=}"
        case $options in name=*) own=none,$options ;; *) own=$options ;; esac
        mount -t cgroup -o "$own" cgroup "/sys/fs/cgroup/${options#name=}"
    done
fi

for private in /run /var/lib /var/log /opt; do
    mount -t tmpfs -o mode=755 tmpfs "$private"
done

mkdir /run/etc /run/etc-work
mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/etc-work overlay /etc

# The kubelet would write these, which are the whole machine's. It leaves alone what has the value that it wants.
fake() {
    echo "$2" >"/run/fake${1##*/}"
    [ ! -e "$1" ] || mount --bind "/run/fake${1##*/}" "$1"
}
fake /proc/sys/vm/overcommit_memory 1
fake /proc/sys/vm/panic_on_oom 0
fake /proc/sys/kernel/panic 10
fake /proc/sys/kernel/panic_on_oops 1
fake /proc/sys/kernel/keys/root_maxkeys 1000000
fake /proc/sys/kernel/keys/root_maxbytes 25000000
# Each start is a boot, on a machine that has no swap and no name server.
fake /proc/sys/kernel/random/boot_id "$(cat /proc/sys/kernel/random/uuid)"
fake /proc/swaps Filename
rm -f /etc/resolv.conf
touch /etc/resolv.conf
mount --make-rshared /

# As under the systemd unit.
umask 077
cd "$dir"
while :; do
    "$@" &
    echo $! >/run/command.pid
    wait $! || sleep 0.2
done
