platform = "openshift"
# Every node of this pool is drained and rebooted.
openshift_pool = "worker"
allow_reboot = True

expected_gpu_pci_id = "10de:2204"
openshift_function_ids = ["10de:1aef"]  # its audio
windows_vm_image_local_path = "~/images/windows-11.qcow2"
