allow_reboot = True
expected_gpu_pci_id = "10de:1eb8"
windows_vm_image_remote_path = "/srv/images/windows-11.qcow2"

storage_provisioner = "nfs"
storage_nfs_export = "nas.example.com:/export/vms"
storage_nfs_options = ["nfsvers=4.1"]
