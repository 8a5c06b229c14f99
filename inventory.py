# Name your host, then:   pyinfra inventory.py deploys/site.py --dry   (and again without --dry)
# docs/settings.md lists every key. `pyinfra-kubevirt init HOST` writes a file like this for you.

ADDRESS = ""  # the host's name or IP address, as you would give it to ssh

settings = {
    "ssh_user": "ubuntu",  # root, or a user with sudo
    # Binding a card to vfio-pci takes one reboot. Without this, the run stops and says so.
    "allow_reboot": False,
    # Needed only if the host has several GPUs, or is using its one. See `lspci -Dnn`.
    # "gpu_pci_addresses": ["0000:01:00.0"],
    # A Windows guest. Leave these out to stop at a proven GPU.
    # "windows_vm_image_remote_path": "/srv/Win11.iso",
    # "windows_vm_unattended": {"accept_eula": False, "user": "", "password": "", "edition": "Pro"},
    # "windows_vm_gpu_driver": "/srv/gpu-driver.exe",
    # "windows_vm_timezone": "Europe/Paris",
}

if not ADDRESS:
    raise SystemExit("inventory.py names no host yet: fill in ADDRESS, ssh_user and allow_reboot.")

hosts = [(ADDRESS, settings)]
