# Stands in for the cmdlets that only Windows has. TEST_WORLD is a JSON file with the machine's state.
$World = Get-Content -Raw $env:TEST_WORLD | ConvertFrom-Json
function Note([string]$Line) { Add-Content -LiteralPath $env:TEST_CALLS -Value $Line }

function Get-PSDrive { $World.drives | ForEach-Object { [pscustomobject]@{ Root = $_ } } }
function Get-ItemProperty { [pscustomobject]@{ ImageState = $World.image_state; OOBEInProgress = 1 } }
function Get-NetIPAddress { [pscustomobject]@{ IPAddress = '10.0.2.2'; InterfaceIndex = 7 } }
function Get-CimInstance { $World.devices }
function Get-PnpDeviceProperty($InstanceId, $KeyName, $ErrorAction) {
    $device = $World.devices | Where-Object PNPDeviceID -EQ $InstanceId
    [pscustomobject]@{ Data = $device.$KeyName }
}
function Get-LocalGroup { @{ Name = 'Administratoren' } }
function Get-LocalUser {
    500, 1000, 1001 | ForEach-Object {
        @{ Name = "user$_"; SID = @{ Value = "S-$_" }; Enabled = $_ -ne 500 }
    }
}
function Get-Process { $World.users | ForEach-Object { [pscustomobject]@{ UserName = $_ } } }
function Get-Partition { @{ Size = 60GB } }
function Get-PartitionSupportedSize { @{ SizeMax = 100GB } }
function Resize-Partition { Note "Resize-Partition $args" }
function Get-ScheduledTaskInfo { @{ LastTaskResult = 31 } }
function Get-ScheduledTask { $World.task }
function Optimize-Volume { Note "Optimize-Volume $args" }
function New-ScheduledTaskAction { "$args" }
function New-ScheduledTaskPrincipal { "$args" }
function Register-ScheduledTask { param($TaskName, [xml]$Xml) Note "Register $args $($Xml.Task.Actions.Exec.Arguments)" }
function Unregister-ScheduledTask { Note "Unregister $args" }
function Start-ScheduledTask { Note "Start $args" }
