gpu_mode = "vgpu"
expected_gpu_pci_id = "10de:1eb8"
vgpu_types = ["GRID T4-4Q"]
windows_vm_image_remote_path = "/srv/images/windows-11.qcow2"
