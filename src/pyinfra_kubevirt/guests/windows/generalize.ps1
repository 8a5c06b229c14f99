# generalize
$ErrorActionPreference = 'Stop'
$Name = 'pyinfra-kubevirt-sysprep'
$sysprep = Join-Path $env:SystemRoot 'System32\Sysprep'
$errors = Join-Path $sysprep 'Panther\setuperr.log'
$task = Get-ScheduledTask -TaskName $Name -ErrorAction SilentlyContinue
if (-not $task) {
    # A cached answer file would win over the one that a new guest brings.
    $old = 'Panther\unattend.xml', 'Setup\pyinfra-kubevirt', 'System32\Sysprep\Panther\setuperr.log'
    foreach ($path in $old | ForEach-Object { Join-Path $env:SystemRoot $_ }) {
        if (Test-Path -LiteralPath $path) { Remove-Item -LiteralPath $path -Recurse -Force }
    }
    # Microsoft does not support Sysprep as SYSTEM. S4U runs it as an administrator, with no password.
    $members = (Get-LocalGroupMember -SID 'S-1-5-32-544').SID.Value
    $user = Get-LocalUser | Where-Object { $_.Enabled -and $members -contains $_.SID.Value } |
        Select-Object -First 1
    $principal = New-ScheduledTaskPrincipal -UserId $user.SID.Value -LogonType S4U -RunLevel Highest
    $action = New-ScheduledTaskAction -Execute (Join-Path $sysprep 'sysprep.exe') `
        -Argument '/generalize /oobe /shutdown /quiet'
    $null = Register-ScheduledTask -TaskName $Name -Principal $principal -Action $action
    Start-ScheduledTask -TaskName $Name
}
elseif ("$($task.State)" -eq 'Ready') {
    $state = Get-ItemProperty -LiteralPath 'HKLM:\SOFTWARE\Microsoft\Windows\CurrentVersion\Setup\State'
    if ($state.ImageState -ne 'IMAGE_STATE_GENERALIZE_RESEAL_TO_OOBE') {
        'failed'
        if (Test-Path -LiteralPath $errors) { Get-Content -LiteralPath $errors -Tail 5 }
    }
}
'end'
