if cd /sys/bus/pci/devices; then
    echo '# pci attributes'
    grep -aH . */class */vendor */device */boot_vga */reset_method */power_state */modalias \
        */numa_node */resource?_resize
    for class in $(grep -lE '^0x(03|1200|0604)' */class); do echo "${class%/*}"/*_link_*; done |
        xargs -r grep -aH .
    # These take the device's lock, which a hung unbind never frees. The reader could not be
    # killed then, so it is left behind.
    { grep --line-buffered -aH '' */driver_override */sriov_numvfs & } | timeout 10 cat ||
        echo 'locked'
    echo '# pci links'
    find * */driver */iommu_group */physfn */reset */resource?_resize -maxdepth 0 -printf '%p %l\n'
    echo '# pci bars'
    grep -aHn -m6 '' */resource | grep -v ' 0x0000000000000000$'
    echo '# pci headers'
    for class in $(grep -lE '^0x(03|1200)' */class); do
        [ -e "${class%/*}/physfn" ] || echo "${class%/*}" $(od -An -v -tx1 -N64 "${class%/*}/config")
    done
    echo '# pci aliases'
    # Only the aliases that could match: all of them would be half a megabyte.
    grep -ah '^alias [a-z_]*pci:' "/lib/modules/$(uname -r)/modules.alias" |
        IDS=$(cat */modalias) awk '
            BEGIN {
                here["v*"]
                for (n = split(ENVIRON["IDS"], ids, "\n"); n; n--) {
                    here[substr(ids[n], 5, 18)]; here[substr(ids[n], 5, 10) "*"]
                }
            }
            { id = substr($2, index($2, ":") + 1) }
            substr(id, 1, 18) in here || substr(id, 1, 11) in here || substr(id, 1, 2) in here'
    echo '# pci names'
    lspci -A linux-sysfs -Dnn
    echo '# pci false groups'
    grep -l noiommu /sys/kernel/iommu_groups/*/name
fi
