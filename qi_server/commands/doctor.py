import json

import typer

from qi_server.options import AsJson


def doctor(as_json: AsJson = False) -> None:
    """Check this machine's GPU, software and clocks. The status is 1 if the GPU cannot serve."""
    from qi_server.doctor import examine

    findings = list(examine())
    if as_json:
        typer.echo(json.dumps([finding._asdict() for finding in findings]))
    else:
        for status, topic, fact, remedy in findings:
            typer.echo(f"{status:5} {topic:12} {fact}" + f"\n{'':18} -> {remedy}" * bool(remedy))
    raise typer.Exit(int(any(finding.status == "fail" for finding in findings)))
