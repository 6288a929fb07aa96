"""Do the phases of `snug profile` add up to an unprofiled step?

    python benchmarks/profile_phases.py [--device cuda]

Each setting runs in a fresh process, which takes watched and plain steps in turns.
Exits 1 if any sum is over 10% off.
"""

import json
import subprocess
import sys

TOLERANCE = 0.10
SETTINGS = (
    "--preset tiny --batch-size 8 --steps 21",
    "--preset tiny --batch-size 8 --micro-batch 1 --steps 21",
    "--preset 5m --batch-size 4 --optimizer adamw --steps 7",
    "--preset 5m --batch-size 4 --grad-checkpoint --in-backward --steps 7",
    "--preset 15m --batch-size 2 --micro-batch 1 --steps 5",
)


def main() -> int:
    print("| Settings | Forward | Backward | Optimizer | Unprofiled step | Sum / step |\n" + "|---" * 6 + "|")
    worst = 0.0
    for settings in SETTINGS:
        flags = [*settings.split(), *sys.argv[1:], "--no-ops", "--json"]
        done = subprocess.run(
            [sys.executable, "-m", "snuglm", "profile", *flags], capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(done.stderr)
        result = json.loads(done.stdout)
        phases = [phase["ms"] for phase in result["phases"].values()]
        ratio = sum(phases) / result["step_ms"]
        worst = max(worst, abs(ratio - 1))
        times = " | ".join(f"{ms:.1f} ms" for ms in (*phases, result["step_ms"]))
        print(f"| `{settings}` | {times} | {ratio:.3f} |", flush=True)
    print(f"\nOn {result['device']}, the worst is {worst:.1%} off; the target is {TOLERANCE:.0%}.")
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
