echo '# addresses'; ip -json -details address show
echo '# routes'; ip -json -4 route show table all; ip -json -6 route show table all
echo '# networkd'; networkctl --json=short list
echo '# client ids'; grep -aH '^CLIENTID=' /run/systemd/netif/leases/*
echo '# dhcp6 iaids'; grep -aH '^DHCP6_CLIENT_IAID=' /run/systemd/netif/links/*
echo '# netplan files'; ls -d /lib/netplan/*.yaml /etc/netplan/*.yaml /run/netplan/*.yaml
echo '# present'; ls -d /etc/cloud/cloud.cfg.d /var/lib/pyinfra-kubevirt/network-change/*
