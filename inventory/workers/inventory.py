"""A control plane with no card, and two workers. See docs/workers.md."""

control_plane = [("plane.example.com", {"node_name": "plane", "expected_gpu_count": 0})]
workers = [
    ("gpu1.example.com", {"node_name": "gpu1", "expected_gpu_pci_id": "10de:1eb8"}),
    (
        "gpu2.example.com",
        {
            "node_name": "gpu2",
            "expected_gpu_pci_id": "10de:26b9",
            "windows_vm_image_remote_path": "/srv/images/windows-11.qcow2",
        },
    ),
]
