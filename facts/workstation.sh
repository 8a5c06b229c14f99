echo '# usb'
if cd /sys/bus/usb/devices; then
    # Names that begin with a letter are the controllers' own hubs.
    find [0-9]* -maxdepth 0 -printf '%p/path:%l\n'
    timeout 10 grep -aH . [0-9]*/idVendor [0-9]*/idProduct [0-9]*/busnum [0-9]*/devnum \
        [0-9]*/bInterfaceClass [0-9]*/manufacturer [0-9]*/product
    echo '# usb times'; grep -ah '^btime' /proc/stat; grep -aH '^I:' /run/udev/data/c189:*
fi
echo '# numa'
cd /sys/devices/system/node &&
    grep -aHE '^[0-9]|MemTotal' node*/cpulist node*/meminfo node*/hugepages/*/nr_hugepages
echo '# core'; grep -a . /sys/devices/system/cpu/cpu0/topology/thread_siblings_list
echo '# cpu policy'; grep -ao '"policyName":"[a-z]*"' /var/lib/kubelet/cpu_manager_state
echo '# kubelet reserves'
awk '/^[^ #]/ { keep = /^(systemReserved|kubeReserved|reservedSystemCPUs):/ } keep && !/^#/' \
    /var/lib/kubelet/config.yaml

echo '# interfaces'
if cd /sys/class/net; then
    grep -aH . */mtu */carrier */bridge/vlan_filtering */phy80211/index
    set -- */bridge
    if [ -d "$1" ]; then
        echo '# bridge vlans'; bridge -json vlan show
        echo '# forwarding'
        timeout 10 iptables -S | grep -aiE '^-P FORWARD|^-A ([^ ]*forward|DOCKER-USER) .*-j ACCEPT'
    fi
fi
cd /

echo '# block members'
timeout 10 lsblk -rno KNAME,FSTYPE | grep -aE '_member$'
echo '# fstab devices'
timeout 10 findmnt --fstab --evaluate -rno SOURCE | grep -a '^/dev/' | xargs -r realpath
