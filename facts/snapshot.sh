echo '# hostname'; hostname || uname -n
echo '# uname'; uname -rm
echo '# uid'; id -u
echo '# now'; date +%s
echo '# os'; grep -a '^[A-Z]' /etc/os-release
echo '# cpu'; grep -m2 -E '^(vendor_id|flags)' /proc/cpuinfo
echo '# memory'; awk '/^MemTotal/ { print $2 }' /proc/meminfo
echo '# processors'; grep -c '^processor' /proc/cpuinfo
echo '# values'
grep -aH '' /proc/cmdline /proc/sys/kernel/random/boot_id /proc/sys/fs/inotify/max_user_instances \
    /sys/module/vfio_iommu_type1/parameters/allow_unsafe_interrupts \
    /sys/module/iommufd/parameters/allow_unsafe_interrupts
echo '# present'
for path in /dev/kvm /sys/firmware/acpi/tables /sys/firmware/acpi/tables/* /sys/module/* \
    /var/lib/kubelet/config.yaml /etc/kubernetes/kubelet.conf /run/containerd; do
    [ ! -e "$path" ] || echo "$path"
done
echo '# interrupts'
awk '/IR-/ { found = 1 } END { if (NR) print found ? "remapped" : "plain" }' /proc/interrupts
echo '# direct groups'; grep -l ' direct$' /sys/kernel/iommu_groups/*/reserved_regions
echo '# framebuffers'
grep -aE ': (BOOTFB|efifb|vesafb|simplefb|simpledrm|simple-framebuffer|efi-framebuffer)' /proc/iomem

echo '# class links'
find /sys/class/block/* /sys/class/net/* /sys/class/drm/* /sys/class/sound/* \
    /sys/class/graphics/* /sys/class/vfio-dev/* /sys/class/nvme/* -maxdepth 0 -printf '%p %l\n'
echo '# stacks'
printf '%s\n' /sys/class/block/*/slaves/* /sys/class/net/*/lower_* /sys/fs/btrfs/*/devices/* \
    /sys/class/nvme-subsystem/*/nvme*
echo '# block'; grep -aH . /sys/class/block/*/dev /sys/class/block/*/dm/name /sys/class/block/*/dm/uuid
echo '# mounts'; grep -aE ' - ([^ ]+ /dev/|zfs )' /proc/self/mountinfo
echo '# zpools'; [ ! -d /sys/module/zfs ] || timeout 10 zpool list -vHPL
echo '# swaps'; grep -a '^/' /proc/swaps
echo '# routes'; ip -o -4 route show
echo '# routes6'; ip -o -6 route show default
echo '# addresses'; ip -o -4 addr show

echo '# open devices'
open=$(find /proc/[0-9]*/fd -maxdepth 1 \( -lname '/dev/nvidia[0-9]*' -o -lname '/dev/dri/*' \
    -o -lname '/dev/snd/*' -o -lname '/dev/fb[0-9]*' -o -lname '/dev/vfio/*[0-9]' \) -printf '%h %l\n')
printf '%s\n' "$open"
echo '# processes'
if [ -n "$open" ]; then
    grep -aH '' $(printf '%s\n' "$open" | sed 's,/fd .*,/comm,' | sort -u)
    # Only the name of a VM: the rest of a command line can hold secrets.
    for file in $(printf '%s\n' "$open" | sed -n 's,/fd /dev/vfio/.*,/cmdline,p' | sort -u); do
        echo "$file:$(timeout 5 sed -zn '/^-name$/ { n; p; q }' "$file" | tr -d '\0')"
        grep -aH '^Cpus_allowed_list' "${file%/*}/status"
    done
fi
echo '# nvidia minors'; grep -aH '^Device Minor' /proc/driver/nvidia/gpus/*/information

echo '# builtin'; grep -a '/vfio-pci.ko' "/lib/modules/$(uname -r)/modules.builtin"
echo '# grub'; grep -aE '^[[:space:]]*(linux|set default)|[{}]$' /boot/grub/grub.cfg
echo '# grubenv'; grep -a '_entry=' /boot/grub/grubenv
echo '# boot files'
grep -aHE '^[[:space:]]*(blacklist|softdep|install|options[[:space:]]+vfio)' \
    /etc/modprobe.d/*.conf /lib/modprobe.d/*.conf
grep -rlZE 'vfio.pci' /etc/udev/rules.d /etc/driverctl.d /etc/initramfs-tools /etc/modules \
    /etc/modules-load.d/*.conf /etc/systemd/system /etc/rc.local /etc/tmpfiles.d \
    /etc/dracut.conf /etc/dracut.conf.d/*.conf /usr/local/bin/*.sh /usr/local/sbin/*.sh |
    xargs -0r grep -aHiE 'vfio|[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]|[0-9a-f]{4}[: ][0-9a-f]{4}'
echo '# started'
started=$(find -L /etc/systemd/system/*.wants /etc/systemd/system/*.requires -type f
    find -L /etc/rc.local /etc/initramfs-tools/scripts -type f -perm -100)
printf '%s\n' "$started" | sed 's,^/etc/systemd/.*/,,'
find /usr/lib/dracut/modules.d -maxdepth 1 -name '*vfio*'
# Only the paths of scripts: the rest of a command can hold secrets.
grep -ahv '^[[:space:]]*[#;]' $started /etc/udev/rules.d/*.rules /etc/modprobe.d/*.conf |
    grep -aoE '/usr/local/s?bin/[[:alnum:]_.+-]+|/(opt|root|home|srv|etc|usr)/[[:alnum:]_./+-]*vfio[[:alnum:]_.+-]*'
echo '# newer than initramfs'
initramfs=/boot/initrd.img
[ -e $initramfs ] || initramfs=/boot/initrd.img-$(uname -r)
find -H /etc/modprobe.d /etc/initramfs-tools /etc/udev/rules.d -type f -newer "$initramfs"
echo '# record'; grep -av '^#' /var/lib/pyinfra-kubevirt/record.json

echo '# kubelet'; grep -aE '^(cgroupDriver|failSwapOn):' /var/lib/kubelet/config.yaml
echo '# containerd'
imports=$(awk '{ sub(/#.*/, "") } /^[ \t]*imports[ \t]*=/ { open = 1 } open; /]/ { open = 0 }' \
    /etc/containerd/config.toml | grep -aoE "\"[^\"]+\"|'[^']+'" | tr -d "\"'" |
    sed 's,^[^/],/etc/containerd/&,')
# Only the tables and these keys: the rest can hold a registry's password.
keys='SystemdCgroup|device_ownership_from_security_context|default_runtime_name|runtime_type'
for file in /etc/containerd/config.toml $imports; do
    sed 's/#.*//' "$file" | tr -d "\"' \t" |
        grep -aoE --label="$file" -H "^\[[^=]*\]|[[:alnum:]_.-]*($keys)=[[:alnum:]_./-]*"
done
echo '# advertised'; grep -ao -m1 -e '--advertise-address=[0-9.]*' /etc/kubernetes/manifests/kube-apiserver.yaml
echo '# certificates'; grep -aH . /etc/kubernetes/pki/*.crt /etc/kubernetes/pki/etcd/*.crt
# The kubelet's key is in the same file, and must not be printed.
client=/var/lib/kubelet/pki/kubelet-client-current.pem
sed -n "/BEGIN CERTIFICATE/,/END CERTIFICATE/ { s,^,$client:,p; /END CERTIFICATE/q; }" $client
echo '# fstab swap'; awk '$1 !~ /^#/ && $3 == "swap" && $4 !~ /noauto/ { print $1 }' /etc/fstab
