"""The README's chart: how many times as fast as the fastest peer each net trains."""

from matplotlib.figure import Figure

PEERS = {"eager": "PyTorch", "channels-last": "PyTorch channels-last", "compiled": "torch.compile", "jax": "JAX"}
PEERS["both"] = "torch.compile, channels-last"


def draw(times: dict[str, dict[str, float]], path: str) -> None:
    fastest = {net: min(PEERS, key=each.__getitem__) for net, each in times.items()}
    leads = [times[net][peer] / times[net]["minidl"] for net, peer in fastest.items()]
    figure = Figure(figsize=(7.5, 3), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(times), leads, color="#2a6fb0")
    labels = [f"{lead:.1f}×  {PEERS[peer]}" for lead, peer in zip(leads, fastest.values(), strict=True)]
    axes.bar_label(bars, labels, padding=4)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlim=(0, max(leads) * 1.5), xlabel="training speed, with the fastest peer for that net at 1")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
