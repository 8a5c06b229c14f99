#!/bin/sh
# The first process, both of Setup and of the system that it installs.
export PATH=/lab:/usr/sbin:/usr/bin
mkdir -p /proc /sys /run /tmp /var/run /cd /c
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
modprobe -a $(cat /conf/modules)
# The drives appear a moment after their controller.
sleep 3
for drive in /dev/sr*; do
    mkdir "/cd/${drive##*/}"
    mount -r -t udf "$drive" "/cd/${drive##*/}" 2>/dev/null ||
        mount -r -t iso9660 "$drive" "/cd/${drive##*/}"
done
sh -e "/lab/$phase.sh" || echo "The $phase script failed."
while :; do sleep 1000; done
