#!/bin/sh
# The first process of a guest that has a shell for a test. It reads one command a line from the second
# serial port. With `then=init` on the kernel's command line, the image's own init takes its place.
export PATH=/usr/bin:/usr/sbin:/bin
/bin/busybox --install -s /bin
mount -t devtmpfs devtmpfs /dev

serve() {
    stty raw -echo
    echo "the shell is ready" >/dev/console
    while read -r line; do
        (set -e && eval "$line") </dev/null 2>&1
        printf '\nexit status %s\n' $?
    done
}

if [ "${then:-}" = init ]; then
    (serve 0<>/dev/ttyS1 >&0) &
    exec /init
fi
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mkdir -p /mnt /run/cryptsetup
/usr/sbin/modprobe -a virtio_pci virtio_blk virtio_net dm-crypt dm-integrity
ip link set lo up
ip link set eth0 up
ip address add "${address:?}/24" dev eth0
serve 0<>/dev/ttyS1 >&0
