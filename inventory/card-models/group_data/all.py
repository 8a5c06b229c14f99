ssh_user = "ubuntu"
allow_reboot = True
gpu_resource_names = {"10de:2204": "nvidia.com/rtx3090", "10de:1eb8": "nvidia.com/t4"}
