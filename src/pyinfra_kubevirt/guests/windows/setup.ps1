# Finishes an unattended install, as SYSTEM, under Windows PowerShell 5.1.
# Setup runs it with Prepare. The task that this registers then runs it with Finish.
param([ValidateSet('Prepare', 'Finish')][string]$Phase)

$ErrorActionPreference = 'Stop'
$ProgressPreference = 'SilentlyContinue'
$Name = 'pyinfra-kubevirt'
$Folder = Join-Path (Join-Path $env:SystemRoot 'Setup') $Name
$Status = Join-Path $Folder 'status.txt'
$Log = Join-Path $Folder 'setup.log'
$Options = '-NoProfile -NonInteractive -ExecutionPolicy Bypass'

function Write-Log([string]$Text) {
    Add-Content -LiteralPath $Log -Encoding UTF8 -Value "$(Get-Date -Format s) $Text"
}

# The controller may be reading the file at this moment.
function Write-Status([string]$Line) {
    foreach ($try in 1..20) {
        try { Add-Content -LiteralPath $Status -Value $Line; return }
        catch { Start-Sleep -Seconds 1 }
    }
}

function Find-OnDrive([string]$Path) {
    foreach ($drive in Get-PSDrive -PSProvider FileSystem) {
        $candidate = Join-Path $drive.Root $Path
        if (Test-Path -LiteralPath $candidate -ErrorAction SilentlyContinue) { return $candidate }
    }
}

# Start-Process -Wait would also wait for whatever the program leaves running.
function Invoke-Program([string]$File, [string]$Arguments, [hashtable]$More = @{}, [int]$Minutes = 20) {
    $process = Start-Process -FilePath $File -ArgumentList $Arguments -PassThru @More
    $null = $process.Handle  # Without a handle, the exit code is lost.
    if (-not $process.WaitForExit($Minutes * 60000)) {
        # It may be showing a dialog, which nobody can see.
        $null = taskkill.exe /T /F /PID $process.Id
        throw "$File did not end in $Minutes minutes"
    }
    Write-Log "$File ended with $($process.ExitCode)"
    $process.ExitCode
}

function Assert-Program([string]$File, [string]$Arguments) {
    $code = Invoke-Program $File $Arguments
    if ($code -ne 0) { throw "$File $Arguments ended with $code" }
}

function Set-Registry([string]$Key, [string]$Value, [int]$Number) {
    Assert-Program reg.exe "add `"HKLM\$Key`" /v $Value /t REG_DWORD /d $Number /f"
}

# The block returns an exit code or nothing. After a reboot, only a step with Repeat begins again.
function Invoke-Step([string]$Step, [scriptblock]$Block, [switch]$Repeat) {
    $lines = @(Get-Content -LiteralPath $Status)
    if ($lines -match "^(ok|failed) $Step( |$)") { return }
    if ($lines -contains "began $Step" -and -not $Repeat) {
        Write-Status "failed $Step interrupted"
        return
    }
    Write-Status "began $Step"
    try { $code = & $Block }
    catch { Write-Log "${Step}: $_"; $code = 'error' }
    if ($code) { Write-Status "failed $Step $code" } else { Write-Status "ok $Step" }
}

# Without the agent, the controller cannot even hear of a failure.
function Invoke-Thrice([scriptblock]$Block) {
    foreach ($try in 1..3) {
        $code = & $Block
        if (-not $code) { return }
        Start-Sleep -Seconds $try
    }
    $code
}

function Remove-AnswerFiles {
    $places = 'Panther', 'System32\Sysprep' | ForEach-Object { Join-Path $env:SystemRoot $_ }
    $copies = Get-ChildItem -LiteralPath $places -Recurse -File -Force -Filter '*unattend*.xml'
    foreach ($copy in $copies) {
        $copy.IsReadOnly = $false
        $stream = $copy.OpenWrite()
        try {
            $stream.Write((New-Object byte[] $copy.Length), 0, $copy.Length)
            $stream.Flush($true)
        }
        finally { $stream.Close() }
        Remove-Item -LiteralPath $copy.FullName -Force
    }
    # Setup has rewritten the file, so free blocks may hold an earlier copy.
    try { Optimize-Volume -DriveLetter $env:SystemDrive[0] -ReTrim | Out-Null }
    catch { Write-Log "the free space was not trimmed: $_" }
}

function Install-Package([string]$Path) {
    $file = Find-OnDrive $Path
    if (-not $file) { throw "no drive has $Path" }
    foreach ($try in 1..60) {
        $code = Invoke-Program msiexec.exe "/i `"$file`" /qn /norestart"
        if ($code -ne 1618) { break }  # Another install is running.
        Start-Sleep -Seconds 10
    }
    if ($code -ne 3010) { $code }  # That code asks for the restart that follows anyway.
}

function Set-Defaults {
    foreach ($timeout in 'standby', 'hibernate') {
        Assert-Program powercfg.exe "/change $timeout-timeout-ac 0"
    }
    # This fails where the firmware offers no hibernation, which is as good.
    $null = Invoke-Program powercfg.exe '/hibernate off'
    # With NLA, nobody can change an expired password over RDP.
    Assert-Program net.exe 'accounts /maxpwage:unlimited'
    # Windows ignores the MTU that DHCP gives, and a pod network's is below 1500.
    foreach ($try in 1..60) {
        $nat = Get-NetIPAddress -IPAddress '10.0.2.2' -ErrorAction SilentlyContinue
        if ($nat) { break }
        Start-Sleep -Seconds 1
    }
    if (-not $nat) { throw 'the first network interface has no address' }
    Assert-Program netsh.exe "interface ipv4 set subinterface $($nat.InterfaceIndex) mtu=1400 store=persistent"
}

# A guest may have a larger disk than its template had.
function Expand-SystemDrive {
    $letter = $env:SystemDrive[0]
    $most = (Get-PartitionSupportedSize -DriveLetter $letter).SizeMax
    if ($most - (Get-Partition -DriveLetter $letter).Size -gt 64MB) {
        Resize-Partition -DriveLetter $letter -Size $most
    }
}

# The installers' exit codes say little, so the controller judges by the card.
function Install-GpuDriver([string]$Installer) {
    $silent = @{ '10DE' = '/s /noeula /noreboot'; '1002' = '-INSTALL'; '8086' = '-s' }
    foreach ($device in Get-CimInstance -ClassName Win32_PnPEntity) {
        $isGpu = $device.CompatibleID -match '^PCI\\CC_(03|12)'
        if ($isGpu -and $device.PNPDeviceID -match '^PCI\\VEN_(10DE|1002|8086)') {
            $null = Invoke-Program $Installer $silent[$Matches[1]]
            return
        }
    }
    throw 'there is no card from NVIDIA, AMD or Intel'
}

# It runs from the CD, so that a secret in it does not reach the disk.
function Invoke-UserScript([string]$Path, [string]$Step) {
    $command = "`$ErrorActionPreference = 'Stop'; & '$Path'; if (-not `$?) { exit `$LASTEXITCODE }"
    $encoded = [Convert]::ToBase64String([Text.Encoding]::Unicode.GetBytes($command))
    Invoke-Program powershell.exe "$Options -OutputFormat Text -EncodedCommand $encoded" @{
        RedirectStandardOutput = Join-Path $Folder "$Step.log"
        RedirectStandardError = Join-Path $Folder "$Step.errors.log"
    } -Minutes 120
}

function Start-Prepare {
    $null = New-Item -ItemType Directory -Path $Folder -Force
    # An error in a user's script quotes its line, so only SYSTEM and administrators may read logs.
    $null = Invoke-Program icacls.exe "$Folder /inheritance:r /grant *S-1-5-18:(OI)(CI)F *S-1-5-32-544:(OI)(CI)F"
    Set-Content -LiteralPath $Status -Value 'began setup'
    $copy = Join-Path $Folder 'setup.ps1'
    Copy-Item -LiteralPath $PSCommandPath -Destination $copy -Force
    Invoke-Step 'registry' {
        Set-Registry 'SYSTEM\CurrentControlSet\Control\BitLocker' PreventDeviceEncryption 1
        Set-Registry 'SYSTEM\CurrentControlSet\Control\Session Manager\Power' HiberbootEnabled 0
        Set-Registry 'SOFTWARE\Microsoft\Windows\CurrentVersion\OOBE' BypassNRO 1
    }
    # A task needs no automatic logon, for which Windows would store the password.
    $everyMinute = '<Repetition><Interval>PT1M</Interval></Repetition>'
    $null = Register-ScheduledTask -TaskName $Name -Force -Xml @"
<Task version="1.2" xmlns="http://schemas.microsoft.com/windows/2004/02/mit/task">
  <Triggers>
    <BootTrigger>$everyMinute</BootTrigger>
    <TimeTrigger>$everyMinute<StartBoundary>2020-01-01T00:00:00</StartBoundary></TimeTrigger>
  </Triggers>
  <Principals>
    <Principal id="System"><UserId>S-1-5-18</UserId><RunLevel>HighestAvailable</RunLevel></Principal>
  </Principals>
  <Settings>
    <MultipleInstancesPolicy>IgnoreNew</MultipleInstancesPolicy><Priority>4</Priority>
  </Settings>
  <Actions Context="System">
    <Exec><Command>powershell.exe</Command><Arguments>$Options -File $copy Finish</Arguments></Exec>
  </Actions>
</Task>
"@
    # A template still has the task that generalized it.
    Unregister-ScheduledTask -TaskName "$Name-sysprep" -Confirm:$false -ErrorAction SilentlyContinue
}

function Test-SetupEnded {
    $state = Get-ItemProperty -LiteralPath 'HKLM:\SOFTWARE\Microsoft\Windows\CurrentVersion\Setup\State'
    if ($state.ImageState -ne 'IMAGE_STATE_COMPLETE') { return $false }
    # The first-run screens may still fetch updates and reboot, as a user of their own.
    $isInFirstRun = (Get-ItemProperty -LiteralPath 'HKLM:\SYSTEM\Setup').OOBEInProgress
    -not ($isInFirstRun -and @((Get-Process -IncludeUserName).UserName) -like '*\defaultuser0')
}

function Start-Finish {
    if (-not (Test-SetupEnded)) { return }
    if (@(Get-Content -LiteralPath $Status) -notcontains 'done') { Invoke-Steps }
    Unregister-ScheduledTask -TaskName $Name -Confirm:$false
}

function Invoke-Steps {
    Invoke-Step 'password' { Remove-AnswerFiles } -Repeat
    Invoke-Step 'virtio' { Invoke-Thrice { Install-Package 'virtio-win-gt-x64.msi' } } -Repeat
    Invoke-Step 'agent' { Invoke-Thrice { Install-Package 'guest-agent\qemu-ga-x86_64.msi' } } -Repeat
    Invoke-Step 'settings' { Set-Defaults } -Repeat
    Invoke-Step 'disk' { Expand-SystemDrive } -Repeat
    $installer = Find-OnDrive 'GPUSETUP.EXE'
    if ($installer) { Invoke-Step 'gpu-driver' { Install-GpuDriver $installer } -Repeat }
    $answers = Find-OnDrive "$Name.ps1"
    if (-not $answers) { throw 'the answer CD is gone' }
    for ($number = 1; ; $number++) {
        $script = Join-Path (Split-Path $answers) "script-$number.ps1"
        if (-not (Test-Path -LiteralPath $script)) { break }
        Invoke-Step "script-$number" { Invoke-UserScript $script "script-$number" }
    }
    Write-Status 'done'
}

try { & "Start-$Phase" }
catch { Write-Log "${Phase}: $_"; exit 1 }
