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
    assert "Will " not in output, output
    assert rig.writes()[before:] == []
    return output
