#!/bin/sh
# A blank machine has nothing to start, so the unit is enabled by its owner. One that runs gets the new program.
set -e
if [ "$1" = configure ] && [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    deb-systemd-invoke try-restart hearthd.service || true
fi
