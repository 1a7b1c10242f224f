#!/bin/sh
# The state directory is the node's identity, and not even a purge removes it.
set -e
if [ "$1" = remove ] && [ -d /run/systemd/system ]; then
    deb-systemd-invoke stop hearthd.service || true
    systemctl --quiet disable hearthd.service || true
fi
