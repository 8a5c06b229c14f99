echo '# dracut'
# Both tools can be installed, and both may bring an update-initramfs. The one in use is the one
# that a new kernel's package ends up running.
updater=$(command -v update-initramfs)
if command -v dracut >/dev/null && ! grep -q mkinitramfs "$updater"; then
    grep -l dracut "$updater" /etc/kernel/postinst.d/dracut
fi
