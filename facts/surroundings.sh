# Prints the files in these folders that count: one hides those of its name in earlier folders.
unhidden() {
    find "$@" -maxdepth 1 ! -type d -printf '%f %p\n' |
        awk '{ path[$1] = $2 } END { for (name in path) print name, path[name] }' |
        sort | cut -d' ' -f2
}

echo '# nvidia rules'
unhidden /usr/lib/udev/rules.d /run/udev/rules.d /etc/udev/rules.d | grep '\.rules$' |
    xargs -r grep -aHE '^[^#]*"/bus/pci/drivers/nvidia"'
echo '# nvidia refusals'
grep -ahE '^[[:space:]]*(alias|install)[[:space:]]+nvidia' /etc/modprobe.d/*.conf /lib/modprobe.d/*.conf

echo '# vfio nodes'; ls -d /dev/vfio/devices/vfio* /sys/class/vfio-dev/vfio*
echo '# vfio options'; grep -aE '^CONFIG_VFIO(_DEVICE_CDEV)?=' "/boot/config-$(uname -r)"

echo '# filesystems'
for folder in / /var/lib/kubelet /var/lib/containerd /opt/local-path-provisioner; do
    path=$folder
    while [ ! -e "$path/" ]; do path=${path%/*}; done
    echo "$folder $(timeout 10 df -Pk "${path:-/}" | tail -n 1)"
done
echo '# logical volumes'
[ ! -d /etc/lvm ] || timeout 10 lvs --readonly --noheadings --units b --nosuffix -o lv_dm_path,vg_free

echo '# eviction'
# Only these keys: the rest of a kubelet's configuration can hold secrets.
for file in /var/lib/kubelet/config.yaml /var/lib/rancher/*/agent/etc/kubelet.conf.d/*.conf; do
    [ ! -r "$file" ] || {
        echo ---
        awk '/^[^ #]/ { keep = /^(evictionHard|evictionSoft|mergeDefaultEvictionSettings):/ }
            keep && !/^#/' "$file"
    }
done
echo '# eviction flags'
grep -ahv '^[[:space:]]*#' /var/lib/kubelet/kubeadm-flags.env /etc/default/kubelet \
    /etc/rancher/*/config.yaml /var/snap/microk8s/current/args/kubelet |
    tr -d "\"'" | grep -aoE 'eviction-(hard|soft)=[^ ]*'

echo '# ufw'
grep -ahE '^(ENABLED|DEFAULT_INPUT_POLICY)=' /etc/ufw/ufw.conf /etc/default/ufw
echo '# ufw rules'; sed -n 's/^### tuple ### //p' /etc/ufw/user.rules
echo '# unmanaged devices'
if [ -d /etc/NetworkManager/ ] || [ -d /usr/lib/NetworkManager/ ]; then
    # In the order in which NetworkManager reads them.
    files=$(unhidden /usr/lib/NetworkManager/conf.d /run/NetworkManager/conf.d \
        /etc/NetworkManager/conf.d | grep '\.conf$')
    for file in $(echo "$files" | grep ^/usr) $(echo "$files" | grep ^/run) \
        /etc/NetworkManager/NetworkManager.conf $(echo "$files" | grep ^/etc); do
        grep -aE '^[[:space:]]*unmanaged-devices[[:space:]]*\+?=' "$file"
    done
fi
