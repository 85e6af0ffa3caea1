"""`monarch estimate`."""

import contextlib
import json
import os
from collections.abc import Iterator

import click

from monarch.cli._options import check_output, check_script, parse_time
from monarch.cli._output import echo
from monarch.cli._scratch import Scratch


def _parse_ranks(_: object, __: object, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(word) for word in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of ranks, such as 0,8,16") from None


@contextlib.contextmanager
def _stdout_kept_clear() -> Iterator[None]:
    """What the script's C code and subprocesses print goes to stderr too."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.option(
    "--device", required=True, metavar="NAME|FILE", help="Such as H100, or a device file."
)
@click.option("--nnodes", type=click.IntRange(1), default=1, help="As torchrun: hosts.")
@click.option(
    "--nproc-per-node", type=click.IntRange(1), default=1, help="As torchrun: ranks on a host."
)
@click.option("-m", "--module", is_flag=True, help="As torchrun: SCRIPT is a module's name.")
@click.option(
    "--steps", type=click.IntRange(2), default=3, show_default=True, help="Optimizer steps to run."
)
@click.option("--ranks", metavar="0,8,...", callback=_parse_ranks, help="One rank for each role.")
@click.option(
    "--mtbf", metavar="TIME", callback=parse_time, help="The job's mean time between failures."
)
@click.option(
    "--checkpoint-time", metavar="TIME", callback=parse_time, help="What a checkpoint takes."
)
@click.option("--restart-time", metavar="TIME", callback=parse_time, help="What a restart takes.")
@click.option(
    "--scratch",
    type=click.Path(file_okay=False),
    metavar="DIR",
    help="The folder that the job writes. It is left as it was.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the estimate as JSON.")
@click.option("--trace", metavar="OUT.json", callback=check_output, help="A timeline to write.")
def estimate(
    script: str,
    arguments: tuple[str, ...],
    device: str,
    nnodes: int,
    nproc_per_node: int,
    module: bool,
    steps: int,
    ranks: list[int] | None,
    mtbf: float | None,
    checkpoint_time: float | None,
    restart_time: float | None,
    scratch: str | None,
    as_json: bool,
    trace: str | None,
) -> None:
    """Estimates the step time and memory of a torchrun SCRIPT, with no GPU."""
    from monarch.estimate import EstimateError, _estimate, _result

    check_script(script, module)
    folder = None if scratch is None else Scratch(scratch, None, "." if module else script)
    try:
        failures = _estimate.checked_goodput(mtbf, checkpoint_time, restart_time)
        if trace is not None:
            _result.check_trace_path(trace)
        with _stdout_kept_clear(), folder.borrowed() if folder else contextlib.nullcontext():
            argv = [*["-m"] * module, script, *arguments]
            reset = folder.reset if folder else lambda: None
            found = _estimate.run(
                argv, device, nnodes, nproc_per_node, steps, ranks, failures, reset
            )
    except (ValueError, OSError) as error:
        raise click.UsageError(str(error)) from None
    except EstimateError as error:
        raise click.ClickException(str(error)) from None
    echo(json.dumps(found.as_dict(), indent=2) if as_json else str(found))
    if trace is not None:
        found.save_trace(trace)
        echo(f"monarch: wrote {trace}", err=True)


COMMANDS = (estimate,)
