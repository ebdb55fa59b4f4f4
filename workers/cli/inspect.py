"""`milena inspect`: the file job as a dry run."""

from typing import Any

import click

from milena.workers.cli._translation import (
    FORMATS,
    input_options,
    jobs_option,
    layout_option,
    shown_errors,
    translation_options,
)


@click.command("inspect")
@click.option("--to", "target", metavar="FORMAT", help=f"Show the losses on the way to {FORMATS}.")
@layout_option
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@translation_options
@input_options
@jobs_option
def command(as_json: bool, **options: Any) -> None:
    """Show what files hold, and what moving them would lose.

    Lists formats, models and records that cannot be replayed. With --to, it translates as `milena translate` would
    with the same options, writes nothing, and groups the losses by code.

    \b
    milena inspect logs/
    milena inspect --to anthropic --as batch --model claude-sonnet-4-5 logs/
    """
    import msgspec

    from milena.workers.files.run.job import run
    from milena.workers.files.run.options import Job
    from milena.workers.files.run.summary import print_tables

    if options["layout"] and not options["target"]:
        raise click.UsageError("--as needs --to.")
    job = Job(**options, dry_run=True)
    with shown_errors():
        counts, _ = run(job, click.echo)
        if as_json:
            click.echo(msgspec.json.format(msgspec.json.encode({"to": job.target} | counts.to_dict())))
        else:
            print_tables(counts, job.target)
