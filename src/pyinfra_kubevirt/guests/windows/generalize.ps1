# generalize
$ErrorActionPreference = 'Stop'
$Name = 'pyinfra-kubevirt-sysprep'
$sysprep = Join-Path $env:SystemRoot 'System32\Sysprep'
$errors = Join-Path $sysprep 'Panther\setuperr.log'

function Start-Sysprep {
    # A cached answer file would win over the one that a new guest brings.
    $old = 'Panther\unattend.xml', 'Setup\pyinfra-kubevirt', 'System32\Sysprep\Panther\setuperr.log'
    foreach ($path in $old | ForEach-Object { Join-Path $env:SystemRoot $_ }) {
        if (Test-Path -LiteralPath $path) { Remove-Item -LiteralPath $path -Recurse -Force }
    }
    # Get-LocalGroupMember fails on a group that has a member from Entra ID.
    $members = @(net.exe localgroup (Get-LocalGroup -SID 'S-1-5-32-544').Name)
    $user = Get-LocalUser | Where-Object { $_.Enabled -and $members -contains $_.Name } |
        Select-Object -First 1
    if (-not $user) { throw 'the guest has no local administrator who is enabled' }
    # Microsoft does not support Sysprep as SYSTEM. S4U runs it as that user, with no password.
    $principal = New-ScheduledTaskPrincipal -UserId $user.SID.Value -LogonType S4U -RunLevel Highest
    $action = New-ScheduledTaskAction -Execute (Join-Path $sysprep 'sysprep.exe') `
        -Argument '/generalize /oobe /shutdown /quiet'
    $null = Register-ScheduledTask -TaskName $Name -Principal $principal -Action $action
    Start-ScheduledTask -TaskName $Name
}

try {
    $task = Get-ScheduledTask -TaskName $Name -ErrorAction SilentlyContinue
    $state = Get-ItemProperty -LiteralPath 'HKLM:\SOFTWARE\Microsoft\Windows\CurrentVersion\Setup\State'
    if (-not $task) { Start-Sysprep }
    elseif ("$($task.State)" -eq 'Ready' -and $state.ImageState -notlike '*GENERALIZE_RESEAL*') {
        'failed'
        "It ended with $((Get-ScheduledTaskInfo -TaskName $Name).LastTaskResult)."
        if (Test-Path -LiteralPath $errors) { Get-Content -LiteralPath $errors -Tail 5 }
    }
}
catch { 'failed'; "$_" }
'end'
