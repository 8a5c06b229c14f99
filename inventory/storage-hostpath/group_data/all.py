allow_reboot = True
expected_gpu_pci_id = "10de:1eb8"
windows_vm_image_remote_path = "/srv/images/windows-11.qcow2"

storage_provisioner = "hostpath"
storage_hostpath_folder = "/var/hpvolumes"
