allow_reboot = True
expected_gpu_pci_id = "10de:1eb8"
windows_vm_image_url = "https://images.example.com/windows-11.qcow2"
metallb_addresses = ["192.0.2.200-192.0.2.220"]

kubernetes_apt_url = "https://apt.example.com/kubernetes/v1.35/"
registry_mirror = "https://registry.example.com"
download_mirror = "~/mirror"
http_proxy = "http://proxy.example.com:3128"
no_proxy = [".example.com", "192.0.2.0/24"]  # with the nodes' own network
# private_ca = open("site-ca.pem").read()
