#!/bin/sh
# Runs in the guest whenever the lab's code there has been replaced.
set -eu
cd "$(dirname "$0")"
cp lab-* /etc/systemd/system/
install -D -t /var/log/lab-audit audit-policy.yaml
systemctl enable --quiet --now lab-mirror.socket lab-standin.path
systemctl try-restart --no-block lab-mirror.service lab-standin.service
