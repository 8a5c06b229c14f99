# status
$file = Join-Path $env:SystemRoot 'Setup\pyinfra-kubevirt\status.txt'
if (Test-Path -LiteralPath $file) { Get-Content -LiteralPath $file -ErrorAction Stop }
'end'
