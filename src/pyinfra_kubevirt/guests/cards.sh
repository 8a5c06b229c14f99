# cards
for card in /sys/bus/pci/devices/*; do
    read -r class <"$card/class"
    case $class in 0x03* | 0x12*) ;; *) continue ;; esac
    read -r vendor <"$card/vendor"
    read -r device <"$card/device"
    bus=${card%:*}
    driver= version=
    if [ -e "$card/driver" ]; then
        driver=$(basename "$(readlink "$card/driver")")
        # A driver that comes with the kernel has no version of its own.
        version=$(cat "$card/driver/module/version" 2>/dev/null || uname -r)
    fi
    echo "card|${vendor#0x}:${device#0x}|$((0x${bus##*:}))|$driver|$version|"
done
echo end
