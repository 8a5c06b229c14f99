"""What every rig test asks of a run."""

import re


def succeeded(result):
    assert result.returncode == 0, result.output
    assert "Traceback" not in result.output, result.output
    return result.output


def refused(result, *codes):
    """A clean failure with exactly these error codes."""
    assert result.returncode != 0, result.output
    assert "Traceback" not in result.output, result.output
    assert set(re.findall(r"error \[([a-z-]+)\]", result.output)) == set(codes), result.output
    return result.output


def quiet(rig, *stages, **data):
    """Neither a preview nor a run finds anything to do."""
    before = len(rig.writes())
    assert "Would " not in succeeded(rig.pyinfra(*stages, "--dry", **data))
    output = succeeded(rig.pyinfra(*stages, **data))
    assert "Now: " not in output, output
    assert rig.writes()[before:] == []
    return output


def lifecycle(rig, *stages, **data):
    """A preview that writes nothing, a run, and a quiet rerun. Returns the first two's output."""
    before = len(rig.writes())
    preview = succeeded(rig.pyinfra(*stages, "--dry", **data))
    assert rig.writes()[before:] == []
    output = succeeded(rig.pyinfra(*stages, **data))
    quiet(rig, *stages, **data)
    return preview, output


def command(rig, *arguments, **options):
    """Run `pyinfra-kubevirt`, with its two outputs kept apart."""
    result = rig.complete("pyinfra-kubevirt", *arguments, **options)
    assert "Traceback" not in result.stderr, result.stderr
    return result
