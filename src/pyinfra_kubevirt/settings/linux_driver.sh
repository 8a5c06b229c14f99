#!/bin/sh
# Installs the distribution's driver for each GPU. cloud-init runs it once, as root.
set -eu
export DEBIAN_FRONTEND=noninteractive
. /etc/os-release

install() {
    apt-get install -y "$@"
}

refuse() {
    echo "gpu_driver=auto: $1" >&2
    exit 1
}

# A file of our own, with the same mirrors as the image's sources.
enable_non_free() {
    lists=/etc/apt/sources.list.d
    sed 's/^Components:.*/Components: contrib non-free non-free-firmware/' \
        $lists/debian.sources >$lists/gpu-driver.sources
    apt-get update
}

# The cloud kernel has no graphics drivers, and GRUB would go on choosing it.
use_full_kernel() {
    install linux-image-amd64
    cloud=$(dpkg-query -W -f '${Package}\n' 'linux-image-*cloud-amd64' || true)
    if [ "$cloud" ]; then
        echo 'linux-base linux-base/removing-running-kernel boolean false' | debconf-set-selections
        touch /run/gpu-driver-needs-reboot
        apt-get purge -y $cloud
    fi
}

ubuntu_nvidia() {
    install ubuntu-drivers-common
    ubuntu-drivers install --gpgpu
    # That leaves out nvidia-smi. The library's name tells which branch was chosen.
    branch=$(dpkg-query -W -f '${db:Status-Status} ${Package}\n' 'libnvidia-compute-*' |
        sed -n 's/^installed libnvidia-compute-//p' | head -n 1)
    install "nvidia-utils-${branch:?ubuntu-drivers found no driver for this card}"
}

debian_nvidia() {
    # Device ids from 0x2900 are Blackwell or later.
    if [ $(($1)) -ge $((0x2900)) ] && [ "${VERSION_ID:-99}" -le 13 ]; then
        refuse "Debian's driver is too old for this card; use Ubuntu"
    fi
    if od -An -tu1 -j4 /sys/firmware/efi/efivars/SecureBoot-* 2>/dev/null | grep -q 1; then
        refuse "Debian builds the driver in the guest, so it would not load under Secure Boot"
    fi
    enable_non_free
    use_full_kernel
    # Debian 12's open modules refuse all but datacentre cards.
    install linux-headers-amd64 nvidia-kernel-dkms nvidia-driver nvidia-smi libcuda1
}

in_tree() {
    if [ "$ID" = ubuntu ]; then
        # It brings the modules that a cloud image leaves out, and the firmware.
        install linux-image-generic
    else
        enable_non_free
        use_full_kernel
        install --install-recommends "$1"
    fi
}

case $ID in
ubuntu | debian) ;;
*) refuse "only Ubuntu and Debian are known, and this is $ID" ;;
esac
systemctl start qemu-guest-agent || true
# apt's daily run may hold its lock. This reaches the apt that ubuntu-drivers starts, too.
export APT_CONFIG=/run/gpu-driver-apt.conf
echo 'DPkg::Lock::Timeout "600";' >$APT_CONFIG

for card in /sys/bus/pci/devices/*; do
    case $(cat "$card/class") in 0x03* | 0x12*) ;; *) continue ;; esac
    case $(cat "$card/vendor") in
    0x10de) "${ID}_nvidia" "$(cat "$card/device")" ;;
    0x1002) in_tree firmware-amd-graphics ;;
    0x8086) in_tree firmware-misc-nonfree ;;
    *) continue ;;
    esac
    touch /run/gpu-driver-needs-reboot
    # A guest's cards are all of one model.
    break
done
