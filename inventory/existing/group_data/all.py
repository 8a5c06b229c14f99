platform = "existing"
kubeconfig = "~/.kube/config"
kube_context = "lab"
storage_class = "ceph-block"

# With no SSH the card cannot be looked up.
expected_gpu_pci_id = "10de:1eb8"
windows_vm_image_local_path = "~/images/windows-11.qcow2"
