if cd /sys/bus/pci/devices; then
    echo '# mdev attributes'
    grep -aH . */mdev_supported_types/*/name */mdev_supported_types/*/available_instances
    echo '# mdev instances'
    find */mdev_supported_types/*/devices/ -mindepth 1 -maxdepth 1
    echo '# vgpu profiles'
    grep -aH . */nvidia/current_vgpu_type
fi
