# cards
$ErrorActionPreference = 'Stop'
function Get-Value($Device, [string]$Key) {
    $found = Get-PnpDeviceProperty -InstanceId $Device.PNPDeviceID -KeyName "DEVPKEY_Device_$Key" `
        -ErrorAction SilentlyContinue
    $found.Data
}
foreach ($device in Get-CimInstance -ClassName Win32_PnPEntity) {
    $isGpu = $device.CompatibleID -match '^PCI\\CC_(03|12)'
    if ($isGpu -and $device.PNPDeviceID -match '^PCI\\VEN_(\w{4})&DEV_(\w{4})') {
        $id = "$($Matches[1]):$($Matches[2])".ToLower()
        $bus = Get-Value $device BusNumber
        $version = Get-Value $device DriverVersion
        "card|$id|$bus|$($device.Service)|$version|$([int]$device.ConfigManagerErrorCode)"
    }
}
'end'
