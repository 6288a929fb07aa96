"""Does any fault end in other weights than the unbroken run's, or destroy what a run had?

    python benchmarks/faults.py [--faults 1000] [--seed 0] [--jobs 2] [--replay N] [--only SCENARIO...]

Each fault follows from the seed and its number. It meets a paused run, whose command is then repeated until
it finishes or refuses. A refusal passes only if no sound copy is left and no file is gone. Afterwards the
run is fetched from its hub, if it has one. With PYTHONPATH it tries another checkout: --known runs the
four faults that lost work in snuglm 0.1.
"""

import argparse
import collections
import hashlib
import json
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import fault_kinds
from fault_scenarios import SCENARIOS, Scenario, Workspace

RERUNS = 3


def contents(folder: Path) -> set[str]:
    """Of the files that cost something to make."""
    files = [path for path in folder.rglob("*") if path.suffix in (".safetensors", ".bin") and path.is_file()]
    return {hashlib.sha256(path.read_bytes()).hexdigest() for path in files if "partial" not in str(path)}


def judged(space: Workspace, fault: fault_kinds.Fault) -> str:
    """`identical`, `refused`, or in capitals what went wrong."""
    if wrong := fault.apply(space):
        return wrong
    before = contents(space.folder / "run")
    for _ in range(RERUNS):
        status, said = space.run()
        if status == 0 or "goes on from there" not in said:
            break
    if status:
        if "add --debug" in said or "error: " not in said:
            return f"CRASHED: {said[-300:]}"
        if not before <= contents(space.folder / "run"):
            return "DESTROYED A FILE"
        return f"REFUSED, WITH A SOUND COPY: {said[-300:]}" if fault.has_copy else "refused"
    if space.result() != space.unbroken:
        return "OTHER WEIGHTS"
    if space.hub and fault.spares_hub:
        shutil.rmtree(space.folder / "run")
        status, said = space.run()
        if status or space.result() != space.unbroken:
            return f"SPOILED THE HUB: {said[-300:]}"
    return "identical"


def campaign(numbers: list[int], seed: int, scenarios: list[Scenario], scratch: Path) -> list[dict]:
    spaces, outcomes = {}, []
    for number in numbers:
        draw = random.Random(f"{seed}/{number}")
        (scenario,) = draw.choices(scenarios, [each.weight for each in scenarios])
        if scenario.name not in spaces:
            spaces[scenario.name] = Workspace(scenario, scratch / scenario.name)
        space = spaces[scenario.name]
        space.reset(hub=draw.random() < 0.6)
        fault = fault_kinds.drawn(draw, space)
        outcome = {"number": number, "scenario": scenario.name, "kind": fault.kind, "what": fault.what}
        outcomes.append(outcome | {"hub": space.hub, "result": judged(space, fault)})
        if outcomes[-1]["result"] not in ("identical", "refused"):
            print(outcomes[-1], file=sys.stderr, flush=True)
    return outcomes


def known(scratch: Path) -> list[dict]:
    spaces = {name: Workspace(SCENARIOS[name], scratch / name) for name in ("pretrain", "lora-of-a-live-run")}
    outcomes = []
    for name, hub, fault in fault_kinds.KNOWN:
        spaces[name].reset(hub)
        outcomes.append(
            {"scenario": name, "kind": fault.kind, "what": fault.what, "result": judged(spaces[name], fault)}
        )
        print(f"{fault.what}: {outcomes[-1]['result'].splitlines()[0]}")
    return outcomes


def in_parallel(options: argparse.Namespace) -> list[dict]:
    command = [sys.executable, *sys.argv, "--share"]
    jobs = [
        subprocess.Popen([*command, str(n)], stdout=subprocess.PIPE, text=True) for n in range(options.jobs)
    ]
    return [outcome for job in jobs for outcome in json.loads(job.communicate()[0])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument(
        "--replay", type=int, nargs="+", metavar="N", help="Only the faults of these numbers."
    )
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--known", action="store_true")
    parser.add_argument("--share", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    numbers, scenarios = (
        options.replay or list(range(options.faults)),
        [SCENARIOS[name] for name in options.only],
    )
    with tempfile.TemporaryDirectory() as scratch:
        if options.share is not None:
            print(
                json.dumps(
                    campaign(numbers[options.share :: options.jobs], options.seed, scenarios, Path(scratch))
                )
            )
            return
        if options.known:
            outcomes = known(Path(scratch))
        else:
            outcomes = (
                in_parallel(options)
                if options.jobs > 1
                else campaign(numbers, options.seed, scenarios, Path(scratch))
            )
    for key in ("scenario", "kind"):
        print(f"By {key}: {dict(collections.Counter(each[key] for each in outcomes).most_common())}")
    refused = collections.Counter(
        each["what"].split()[-1] for each in outcomes if each["result"] == "refused"
    )
    print(f"Refused, by file: {dict(refused.most_common())}")
    results = collections.Counter(each["result"].partition(":")[0] for each in outcomes)
    print(f"{len(outcomes):,} faults: {dict(results.most_common())}")
    sys.exit(bool(results.keys() - {"identical", "refused"}))


if __name__ == "__main__":
    main()
