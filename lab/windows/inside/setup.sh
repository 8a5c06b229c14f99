# Does what the answer file's windowsPE pass says, and reboots.
. /lab/answers.sh
read_answers autounattend.xml
[ "$(answer //UserData/AcceptEula)" = true ]
[ "$(answer //Disk/WillWipeDisk)" = true ]

# Windows promises no order of disks. With this one, any other disk would be the one to be wiped.
number=$(($(answer //Disk/DiskID) + 1))
disk=/dev/$(ls -r /sys/block | grep -E '^(sd|vd|nvme)' | sed -n "${number}p")
{
    echo 'label: gpt'
    for order in $(seq "$(answer 'count(//CreatePartition)')"); do
        size=$(answer "//CreatePartition[Order=$order]/Size")
        case $(answer "//CreatePartition[Order=$order]/Type") in
        EFI) type=uefi; echo "$order" >/tmp/efi ;;
        MSR) type=E3C9E316-0B5C-4DB8-817D-F92DF00215AE ;;
        Primary) type=EBD0A0A2-B9E5-4433-87C0-68B6B72699C7 ;;
        esac
        echo "${size:+size=${size}MiB, }type=$type"
    done
} | sfdisk -q --wipe always "$disk"

efi=$disk$(cat /tmp/efi) windows=$disk$(answer //InstallTo/PartitionID)
mkfs.fat "$efi" >/dev/null
mkfs.fat -F 32 -n WINDOWS "$windows" >/dev/null
mkdir /efi /tmp/image
mount -t vfat "$efi" /efi
mount -t vfat "$windows" /c
wimlib-imagex apply /cd/*/sources/install.wim "$(answer "//MetaData[Key='/IMAGE/INDEX']/Value")" \
    /tmp/image --quiet
cp -r /tmp/image/boot/* /efi
cp /tmp/image/edition /c
cat /proc/sys/kernel/random/uuid >/c/install-id
answer //SetupUILanguage/UILanguage >/c/language
touch /c/generalized
umount /efi /c
reboot -f
