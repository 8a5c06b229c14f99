echo '# grub'; grep -aE '^\s*(set default=|menuentry |submenu |function |linux|initrd|})' /boot/grub/grub.cfg
echo '# grubenv'; grep -a = /boot/grub/grubenv
echo '# images'; stat -L -c '%n %s %Y %i-%s-%.9Y' /boot/initrd.img-*
echo '# newest'; readlink /boot/initrd.img || readlink /initrd.img
echo '# free'; df -B1 --output=avail /boot | sed 1d
echo '# booted'; sed -n 's/^btime //p' /proc/stat
echo '# programs'; for program in mkinitramfs grub-mkconfig; do command -v $program; done
echo '# crypttab'; grep -v '^\s*#' /etc/crypttab
echo '# zfs encryption'; zfs get -H -o value encryption /
echo '# qemu'; grep -l '^qemu-\(kvm\|system\)' /proc/[0-9]*/comm
