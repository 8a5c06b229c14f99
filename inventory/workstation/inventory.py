"""A Windows workstation with the LAN, a drive, USB devices and cores. See docs/workstation.md."""

hosts = [
    (
        "studio1.example.com",
        {
            "expected_gpu_pci_id": "10de:2684",
            "allow_reboot": True,
            # A change to dedicated_cpus or hugepages restarts the kubelet, with the guests off.
            "allow_guest_shutdown": True,
            # The host's addresses move from this interface to a new bridge, br0.
            "lan_interface": "eno1",
            "guests": [
                {
                    "name": "studio",
                    "image_remote_path": "/srv/images/windows-11.qcow2",
                    "cpus": 12,
                    "memory": "32Gi",
                    "dedicated_cpus": True,
                    "hugepages": True,
                    # Sunshine and Parsec are found on the LAN, and need no ports listed.
                    "lan": True,
                    # A licence dongle. `pyinfra-kubevirt doctor` lists the host's USB ids.
                    "usb_devices": ["0529:0001"],
                    # An NVMe drive, and the USB controller of the ports beside the monitor.
                    "pci_devices": ["04:00.0", "0b:00.3"],
                }
            ],
        },
    )
]
