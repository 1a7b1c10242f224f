#!/bin/sh
# Stands in for systemd's systemctl, for the one unit. It starts what the unit says, and logs each verb.
set -eu
unit=/etc/systemd/system/hearthd.service
[ -e "$unit" ] || unit=/usr/local/lib/systemd/system/hearthd.service
[ "$1" != --version ] || exec /usr/bin/systemctl --version
[ "$1" != --quiet ] || shift
echo "$1" >>/var/log/systemctl

is_active() {
    [ -e /run/hearthd.pid ] && [ -e "/proc/$(cat /run/hearthd.pid)/exe" ]
}

case $1 in
daemon-reload | enable) [ -e "$unit" ] ;;
is-active) is_active ;;
restart)
    if is_active; then kill "$(cat /run/hearthd.pid)"; fi
    while is_active; do sleep 0.05; done
    # This generator reads a file with systemd's own parser, and prints its variables for a shell.
    mkdir -p /run/systemctl/environment.d
    ln -sf "$(sed -n 's/^EnvironmentFile=-//p' "$unit")" /run/systemctl/environment.d/unit.conf
    set -a
    eval "$(XDG_CONFIG_HOME=/run/systemctl /usr/lib/systemd/user-environment-generators/30-systemd-environment-d-generator)"
    setsid sh -c "echo \$\$ >/run/hearthd.pid; exec $(sed -n 's/^ExecStart=//p' "$unit")" </dev/null >>/var/log/hearthd 2>&1 &
    ;;
*) exit 64 ;;
esac
