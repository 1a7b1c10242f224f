#!/bin/sh
# server.sh NUMBER DIR HOST_NAME: a machine at 10.9.0.NUMBER that runs sshd, with a network, a host name
# and system directories of its own. DIR has the keys, and a stand-in for systemctl.
set -eu
number=$1 dir=$2 name=$3

if [ $# = 3 ]; then
    ip netns add "server$number"
    ip link add "port$number" type veth peer name eth0 netns "server$number"
    ip link set "port$number" master switch up
    exec ip netns exec "server$number" unshare --uts sh "$0" "$@" inside
fi

ip link set lo up
ip address add "10.9.0.$number/24" dev eth0
ip link set eth0 up
ip route add default via 10.9.0.1
/usr/bin/python3 -c 'import socket, sys; socket.sethostname(sys.argv[1])' "$name"

cp -a /etc "$dir/etc"
mount --bind "$dir/etc" /etc
for private in /run /tmp /usr/local/bin /var/lib /var/log; do
    # DIR may be under one of these, and stays within reach as the working directory.
    cd "$dir" 2>/dev/null || :
    mount -t tmpfs -o mode=755 tmpfs "$private"
done
mkdir -p /run/sshd /run/systemd/system
install -m 755 systemctl.sh /usr/local/bin/systemctl
install -m 600 host_key /etc/ssh/host_key
install -m 644 user_key.pub /etc/ssh/test_keys
cd /

rm -f /etc/default/hearthd /etc/systemd/system/hearthd.service
printf '%s:x:%s:%s::/:/bin/sh\n' root 0 0 sshd 900 900 deploy 901 901 guest 902 902 >/etc/passwd
printf '%s:*:1::::::\n' root sshd deploy guest >/etc/shadow
printf '%s: files\n' passwd group shadow hosts >/etc/nsswitch.conf
printf 'Defaults !fqdn\ndeploy ALL=(ALL) NOPASSWD: ALL\nguest ALL=(ALL) ALL\n' >/etc/sudoers
printf 'HostKey /etc/ssh/host_key\nAuthorizedKeysFile /etc/ssh/test_keys\nStrictModes no\n' >/etc/ssh/sshd_config
exec /usr/sbin/sshd -D -e
