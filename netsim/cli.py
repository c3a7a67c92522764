"""The command line. Heavy libraries are imported only after the settings are validated."""

import argparse
import gc
import logging
import os
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from netsim.errors import InputError, RunError
from netsim.version import VERSION

if TYPE_CHECKING:
    from netsim.config import Scenario

COMMANDS = ("run", "check", "init", "sweep", "report", "validate")


class InterruptHandler:
    """Raises KeyboardInterrupt for SIGINT and SIGTERM.

    It also records the signal, since compiled code can discard the exception.
    """

    def __init__(self) -> None:
        self.signal_number: int | None = None
        self.resume_arguments: list[str] = []  # set once there is a checkpoint to resume from

    def __call__(self, signal_number: int, frame: Any) -> None:
        self.signal_number = signal_number
        raise KeyboardInterrupt


class ConsoleHandler(logging.Handler):
    """Print each distinct message once on stderr, above the progress bar."""

    def __init__(self) -> None:
        super().__init__()
        self.printed_messages: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        if (message := record.getMessage()) not in self.printed_messages:
            self.printed_messages.add(message)
            tqdm.write(message, file=sys.stderr)


@contextmanager
def _log_to_console(quiet: bool) -> Iterator[None]:
    logger, handler = logging.getLogger("netsim"), ConsoleHandler()
    previous_level = logger.level
    logger.setLevel(logging.WARNING if quiet else logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def run_program() -> NoReturn:
    """The entry point of `netsim` and `python -m netsim`."""
    status = main()
    if "triton" not in sys.modules:  # its bindings would report uncollected objects as leaks
        gc.freeze()  # skips the collections at exit, which traverse every imported module
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    """Execute a command. Return 0 on success, 2 on bad input, 130 on Ctrl-C and 1 otherwise."""
    try:
        try:
            return _execute_command(list(sys.argv[1:] if argv is None else argv))
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        # The reader has exited, as `head` does. Python would raise again when it flushes at exit.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 1


def _execute_command(arguments: list[str]) -> int:
    if arguments and arguments[0] not in (*COMMANDS, "-h", "--help", "--version"):
        arguments.insert(0, "run")
    args = _build_parser().parse_args(arguments, argparse.Namespace(arguments=arguments))
    interrupt = InterruptHandler()
    previous_handlers = {
        number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        with _log_to_console(getattr(args, "quiet", False)):
            args.command(args, interrupt)
        return 0
    except BaseException as error:
        if interrupt.signal_number:
            message, status = "stopped", 130 if interrupt.signal_number == signal.SIGINT else 1
        elif isinstance(error, InputError | RunError | MemoryError):
            message = f"error: {str(error) or 'out of memory'}"
            status = 2 if isinstance(error, InputError) else 1
        else:
            raise
        print(f"netsim: {message}", file=sys.stderr)
        if interrupt.resume_arguments and status != 2:
            command = shlex.join([sys.executable, "-m", "netsim", *interrupt.resume_arguments])
            print(f"Resume from the last checkpoint with:\n  {command}", file=sys.stderr)
        return status
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="netsim",
        usage="netsim SCENARIO.toml [options]\n       netsim COMMAND ...",
        description="Simulate federated spiking networks that are aggregated over the air.",
        epilog="Try: netsim circle_120m --set channel.noise_dbm=-30. "
        "A run also takes --out DIR, --resume, --overwrite and --quiet: see netsim run --help.",
    )
    parser.add_argument("--version", action="version", version=f"netsim {VERSION}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True, prog="netsim")

    def add_command(name: str, command: Any, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(command=command)
        return subparser

    run = add_command("run", _run_scenario, 'run one scenario ("run" may be omitted)')
    check = add_command("check", _check_scenario, "validate a scenario and print a round's cost")
    init = add_command("init", _copy_scenarios, "copy the bundled scenarios to a directory")
    sweep = add_command("sweep", _run_sweep, "run the missing runs of a study's cases and seeds")
    report = add_command("report", _report, "write an HTML report on runs or sweeps")
    add_command("validate", _validate, "compare netsim with published results and closed forms")
    for subparser in (run, check):
        subparser.add_argument("scenario", metavar="SCENARIO", help="a TOML file or a bundled name")
    for subparser in (run, check, sweep):
        subparser.add_argument(
            "--set", action="append", default=[], metavar="KEY=VALUE", help="override a key"
        )
    run.add_argument("--out", metavar="DIR", help="output directory (default: new, under runs/)")
    run.add_argument("--resume", action="store_true", help="continue from the checkpoint in --out")
    run.add_argument("--overwrite", action="store_true", help="replace the run in --out")
    run.add_argument(
        "--reuse-training", metavar="DIR", help="skip the training that this run or sweep has done"
    )
    run.add_argument("--quiet", action="store_true", help="no progress bar and no summary")
    init.add_argument("dir", metavar="DIR", nargs="?", default="scenarios", help="(scenarios)")
    sweep.add_argument("study", metavar="STUDY", help="a TOML file")
    sweep.add_argument("--out", metavar="DIR", help="output directory (default: runs/STUDY)")
    sweep.add_argument("--jobs", metavar="N", type=int, help="concurrent runs (default: by cores)")
    sweep.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    sweep.add_argument("--quiet", action="store_true", help="no progress bar and no summary")
    report.add_argument("dirs", metavar="DIR", nargs="+", help="a run or sweep directory")
    report.add_argument("--out", metavar="FILE", help="the file to write (default: report.html)")
    report.add_argument(
        "--target", metavar="ACCURACY", type=float, help="the accuracy to compare costs at, 0–1"
    )
    report.add_argument("--baseline", metavar="LABEL", help="the setting for paired differences")
    report.add_argument("--tables", metavar="DIR", help="also write the tables as CSV and LaTeX")
    return parser


def _parse_overrides(args: argparse.Namespace) -> dict[str, Any]:
    from netsim.config.loading import parse_assignment

    return dict(map(parse_assignment, args.set))


def _load_scenario(args: argparse.Namespace) -> Scenario:
    from netsim.config.identity import list_input_files
    from netsim.config.loading import load_scenario

    scenario = load_scenario(args.scenario, _parse_overrides(args))
    list_input_files(scenario)  # raises InputError for a missing file
    return scenario


def _run_scenario(args: argparse.Namespace, interrupt: InterruptHandler) -> None:
    scenario = _load_scenario(args)
    from netsim.simulation.compilation import compile_solver_concurrently
    from netsim.simulation.runner import create_run_path, run
    from netsim.simulation.summary import format_summary
    from netsim.sweeps.progress import create_progress_bar

    out = Path(args.out) if args.out else None if args.resume else create_run_path(args.scenario)
    bar: Any = None

    def update_progress(progress: Any) -> None:
        nonlocal bar
        directory = f"./{out}" if str(out).startswith("-") else str(out)  # else it is an option
        interrupt.resume_arguments = [f"{directory}/scenario.toml", "--out", directory, "--resume"]
        if interrupt.signal_number:
            raise KeyboardInterrupt
        if bar is None:
            bar = create_progress_bar(
                not args.quiet, total=scenario.rounds, initial=progress.rounds, unit="round"
            )
        if progress.accuracy is not None:
            bar.set_postfix_str(f"accuracy {progress.accuracy:.1%}", refresh=False)
        bar.update(progress.rounds - bar.n)

    try:
        with compile_solver_concurrently(scenario):
            # `run` loads the scenario again, since a stored run's format may have other defaults.
            trace = run(
                args.scenario,
                out,
                _parse_overrides(args),
                resume=args.resume,
                overwrite=args.overwrite,
                reuse_training=args.reuse_training,
                watch=update_progress,
            )
    finally:
        if bar is not None:
            bar.close()
    if not args.quiet:
        print(format_summary(trace.info, out))


def _run_sweep(args: argparse.Namespace, interrupt: InterruptHandler) -> None:
    from netsim.sweeps.runner import execute_sweep

    def enable_resume() -> None:
        interrupt.resume_arguments = args.arguments

    overrides = _parse_overrides(args)
    trace, failure_message, reused_round_count = execute_sweep(
        args.study, args.out, args.jobs, args.scheduler, overrides, not args.quiet, enable_resume
    )
    if not args.quiet:
        finished_count = (trace.runs.status == "finished").sum()
        print(f"Runs       {finished_count} of {len(trace.runs)} finished")
        if reused_round_count:
            round_count = trace.runs.rounds.sum()
            print(f"Reused     the local training of {reused_round_count} of {round_count} rounds")
        print(f"Tables     {trace.path}")
    if failure_message:
        raise RunError(failure_message)


def _report(args: argparse.Namespace, interrupt: InterruptHandler) -> None:
    from netsim.reporting.report import report

    out = Path(args.out) if args.out else None
    options = {"target_accuracy": args.target, "baseline": args.baseline, "tables": args.tables}
    print(report(list(map(Path, args.dirs)), out, **options))


def _check_scenario(args: argparse.Namespace, interrupt: InterruptHandler) -> None:
    scenario = _load_scenario(args)
    from netsim.simulation.check import check_scenario

    print(check_scenario(scenario))


def _validate(args: argparse.Namespace, interrupt: InterruptHandler) -> None:
    from netsim.validation.comparisons import COMPARISONS

    results = []
    for compare in COMPARISONS:
        print(f"{compare.__doc__}\n{'':28}{'expected':>12}{'actual':>12}{'tolerance':>12}")
        for row in compare():
            expected = f"{'≥ ' if row.is_lower_bound else ''}{row.expected:.6g}"
            values = f"{expected:>12}{row.actual:>12.6g}{row.tolerance:>12.2g}"
            print(f"  {row.name:26}{values}  {'ok' if row.passed else 'FAILED'}", flush=True)
            results.append(row.passed)
        print()
    if not all(results):
        raise RunError(f"{results.count(False)} of {len(results)} comparisons failed")
    print(f"All {len(results)} comparisons passed.")


def _copy_scenarios(args: argparse.Namespace, interrupt: InterruptHandler) -> None:
    from netsim.config.loading import get_bundled_directory

    directory, lines = Path(args.dir), []
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for source in sorted(get_bundled_directory().glob("*.toml")):
            target = directory / source.name
            if target.exists():
                lines.append(f"kept   {target}, which already exists")
            else:
                target.write_bytes(source.read_bytes())
                lines.append(f"wrote  {target}")
    except OSError as error:
        raise InputError(f"{error.filename or directory}: {error.strerror}") from None
    print(*lines, sep="\n")
