#!/bin/sh
# Stands in for systemd's systemctl, for the one unit. It starts what the unit says, and logs each verb.
set -eu
unit=/etc/systemd/system/hearthd.service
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
    settings=$(sed -n 's/^EnvironmentFile=-//p' "$unit")
    set -a
    # shellcheck source=/dev/null
    [ ! -e "$settings" ] || . "$settings"
    setsid sh -c "echo \$\$ >/run/hearthd.pid; exec $(sed -n 's/^ExecStart=//p' "$unit")" </dev/null >>/var/log/hearthd 2>&1 &
    ;;
*) exit 64 ;;
esac
