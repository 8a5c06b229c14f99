# Sets a generalized system up from its answer CD, and then serves the agent and RDP.
. /lab/answers.sh
mount -t vfat -o sync "$(blkid -t LABEL=WINDOWS -o device)" /c

# The agent runs one of these to shut down.
for name in shutdown poweroff; do ln -sf /lab/power-off.sh /usr/sbin/$name; done
port=$(dirname "$(grep -l org.qemu.guest_agent /sys/class/virtio-ports/*/name)")
qemu-ga -p "/dev/${port##*/}" -t /run &
if [ -e /sys/class/net/eth0 ]; then
    ip link set eth0 up
    udhcpc -b -q -i eth0 -s /lab/lease.sh >/dev/null &
fi

if [ -e /c/generalized ] && read_answers autounattend.xml; then
    echo 'began setup' >/c/status
    answer //ComputerName >/c/computer
    answer //LocalAccount/Name >/c/user
    answer //fDenyTSConnections >/c/denies-rdp
    for driver in /cd/*/gpusetup.exe; do
        if [ -e "$driver" ]; then sha256sum <"$driver" >/c/gpu-driver; fi
    done
    # No PowerShell runs here. A script's `exit N` is taken as its result, and `hang` as a stall.
    for script in /cd/*/script-*.ps1; do
        [ -e "$script" ] || continue
        step=$(basename "$script" .ps1)
        echo "began $step" >>/c/status
        if grep -q hang "$script" && [ ! -e /c/has-hung ]; then touch /c/has-hung; exit; fi
        code=$(sed -n 's/.*exit \([1-9]\).*/\1/p' "$script")
        if [ "$code" ]; then echo "failed $step $code"; else echo "ok $step"; fi >>/c/status
    done
    rm /c/generalized
    echo done >>/c/status
fi
if [ "$(cat /c/denies-rdp)" = false ]; then nc -ll -p 3389 -e /lab/rdp.sh & fi
