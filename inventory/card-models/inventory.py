"""Two card models in one cluster, and audio for a guest. See docs/providers.md."""

control_plane = [("t4.example.com", {"node_name": "t4", "expected_gpu_pci_id": "10de:1eb8"})]
workers = [
    (
        "rtx.example.com",
        {
            "node_name": "rtx",
            "expected_gpu_pci_id": "10de:2204",
            # "audio" would do, but `render` cannot look the id up.
            "gpu_functions": ["10de:1aef"],
            "windows_vm_image_remote_path": "/srv/images/windows-11.qcow2",
        },
    )
]
