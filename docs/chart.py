"""Draw `h100.svg`, the README's chart, from the tables in `performance.md`."""

from pathlib import Path

import matplotlib.pyplot as plt

HERE = Path(__file__).parent
SHOWN = {
    "row_rms_norm": "a user's RMS norm, both passes",
    "row_cross_entropy_128256": "cross_entropy, both passes",
    "gather_causal_conv": "a user's convolution, both passes",
    "recurrence_last": "a user's recurrence, both passes",
    "grad_snake": "a user's Snake, both passes",
    "flip_u8_nhwc_w": "flip, 64 RGB frames",
    "polygamma_f32_n2": "polygamma, n = 2",
    "poisson_50": "poisson, rate 50",
    "psroi_rfcn_coco": "psroi_pool, R-FCN",
    "gather_roi_align": "roi_align, both passes",
    "pull_uniform_11": "pull, 1.7 million keys",
    "push_uniform_11": "push, 1.7 million keys",
}


def times() -> dict[str, tuple[float, ...]]:
    """Ours, the floor and PyTorch's, from the first row of each name."""
    found, header = {}, []
    for line in (HERE / "performance.md").read_text(encoding="utf-8").splitlines():
        cells = [cell.strip() for cell in line.replace("torchvision", "PyTorch").split("|")[1:-1]]
        if cells[:1] == ["Workload"]:
            header = cells
        elif cells and cells[0] in SHOWN and cells[0] not in found:
            found[cells[0]] = tuple(
                float(cells[header.index(c)]) for c in ("Ours", "Floor", "PyTorch")
            )
    return found


def main() -> None:
    plt.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "h100"})
    figure, ax = plt.subplots(figsize=(8, 3.3), layout="constrained")
    measured = times()
    for row, (ours, floor, peer) in enumerate(measured[name] for name in SHOWN):
        ax.barh(row, 100, 0.75, color="#dfe3e8", label="eager PyTorch")
        ax.barh(row, 100 * ours / peer, 0.75, color="#1f6fb2", label="numba_phi")
        ax.vlines(100 * floor / peer, row - 0.375, row + 0.375, "#f5a623", label="memory floor")
        ax.text(100 * ours / peer + 1, row, f"{ours:.0f} µs, {peer / ours:.1f}x", va="center")
        ax.text(99, row, f"{peer:.0f} µs", va="center", ha="right", color="#555555")
    ax.set_yticks(range(len(SHOWN)), SHOWN.values())
    ax.set(xlim=(0, 100), ylim=(len(SHOWN) - 0.5, -0.5), xticks=[])
    ax.set_title("Time on an H100", loc="left", fontsize=10)
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    legend = dict(zip(*ax.get_legend_handles_labels()[::-1], strict=True))
    ax.legend(legend.values(), legend, loc=(0.27, 1), ncols=3, frameon=False)
    figure.savefig(HERE / "h100.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
