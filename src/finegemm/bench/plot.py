"""Results as a picture: for each suite, every contender's share of the floor's speed."""

from pathlib import Path

from finegemm.bench.report import by_suite
from finegemm.bench.results import DROP_IN, OURS, PARTIAL_PEER, Run, peers

_COLOURS = {OURS: "#0b6fb8", DROP_IN: "#7fb6e0", "DeepGEMM": "#e07b00"}
_COLOURS |= dict.fromkeys(("cuBLASLt unscaled", PARTIAL_PEER), "#b9b9b9")
_OTHER_COLOUR = "#5a9a4a"


def save(run: Run, path: Path) -> None:
    from matplotlib.figure import Figure  # an optional dependency

    suites = by_suite([result for result in run.results if not result.kind.startswith("host")] or run.results)
    figure = Figure(figsize=(12, 0.4 + 3.3 * len(suites)), layout="constrained")
    figure.suptitle(f"{run.device}: higher is faster")
    for row, (suite, results) in enumerate(suites.items()):
        axes = figure.add_subplot(len(suites), 1, row + 1)
        rivals = [peer for peer, mode in peers(results) if mode == "plain"]
        names = [OURS, *[DROP_IN] * ("DeepGEMM" in rivals and any(DROP_IN in r.us for r in results)), *rivals]
        width = 0.8 / len(names)
        for i, name in enumerate(names):
            shares = [100 * r.floor_us / r.us[name]["plain"] if name in r.us else 0 for r in results]
            places = [case - 0.4 + (i + 0.5) * width for case in range(len(results))]
            axes.bar(places, shares, width, label=name, color=_COLOURS.get(name, _OTHER_COLOUR))
        mixed = len({r.kind for r in results}) > 1
        labels = [str(r.case) if mixed else str(r.case).removeprefix(r.kind) for r in results]
        axes.set_xticks(range(len(results)), labels, rotation=50, ha="right", fontsize=7)
        axes.set(ylabel="% of the floor's speed", xlim=(-0.6, len(results) - 0.4))
        axes.set_title(suite, loc="left")
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=len(names), frameon=False, fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
