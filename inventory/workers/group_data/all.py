ssh_user = "ubuntu"
allow_reboot = True
