#!/bin/sh
# The workstation's LAN: a DHCP server, untagged and on VLAN 20, in a network namespace of its own.
set -eu
if [ ! -e /run/netns/router ]; then
    udevadm wait /sys/class/net/enp0s9
    ip netns add router
    ip link set enp0s9 netns router
    ip -netns router -batch - <<END
link set enp0s9 up
address add 198.51.100.1/24 dev enp0s9
link add tagged link enp0s9 type vlan id 20
link set tagged up
address add 203.0.113.1/24 dev tagged
END
fi
exec ip netns exec router dnsmasq --keep-in-foreground --no-resolv --no-ping --dhcp-authoritative \
    --dhcp-range=198.51.100.50,198.51.100.200 --dhcp-range=203.0.113.50,203.0.113.200 \
    --dhcp-leasefile=/var/lib/misc/lab.leases
