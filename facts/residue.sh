echo '# residue'
for path in /etc/rancher/k3s /var/lib/rancher/k3s /run/k3s /usr/local/bin/k3s \
    /etc/systemd/system/k3s*.service \
    /etc/rancher/rke2 /var/lib/rancher/rke2 /usr/local/bin/rke2 /opt/rke2 \
    /etc/k0s /var/lib/k0s /run/k0s /usr/local/bin/k0s /etc/systemd/system/k0s*.service \
    /var/snap/microk8s /etc/systemd/system/snap.microk8s.daemon-kubelite.service; do
    [ ! -e "$path" ] || echo "$path"
done
# These links outlive their target, and come before the real tools in PATH.
find /usr/local/bin/kubectl /usr/local/bin/crictl /usr/local/bin/ctr -maxdepth 0 \
    -lname '*k3s' -printf '%p -> %l\n'
