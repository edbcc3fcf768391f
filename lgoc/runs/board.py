"""TensorBoard events of a run."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

TAGS = {
    "cost": "convergence/cost",
    "true_cost": "convergence/true_cost",
    "predicted_cost": "convergence/predicted_cost",
    "gap": "convergence/gap",
    "gradient_norm": "convergence/gradient_norm",
    "step_size": "convergence/step_size",
    "model_error": "model/error_vs_nominal",
    "gradient_error": "model/gradient_error",
    "violation": "safety/bound_violation",
    "risk": "safety/expected_extra_cost",
    "experiment_s": "time/experiment_s",
    "learn_s": "time/learn_s",
}
LAYOUT = {
    "1 Convergence": {
        "Cost: measured and predicted": ["convergence/(predicted_|true_)?cost"],
        "Gap to the optimum": ["convergence/gap"],
        "Gradient norm": ["convergence/gradient_norm"],
    },
    "2 Model quality": {
        "Error on the new trial, relative to the nominal model": ["model/error_vs_nominal"],
        "Error on the new trial, by state": ["error/.*"],
        "Uncertainty on the new trial, by state": ["uncertainty/.*"],
        "Gradient error": ["model/gradient_error"],
    },
    "3 Safety": {
        "Excess over state bounds": ["safety/bound_violation"],
        "Expected extra cost": ["safety/expected_extra_cost"],
        "Step size": ["convergence/step_size"],
    },
    "4 Time": {"Seconds per trial": ["time/.*"]},
}
RESULTS = ("best_cost", "total_cost", "experiments", "gap")


class Board:
    """Events from trial `first` on replace those that an earlier process wrote, so resumed curves continue."""

    def __init__(self, folder: Path, first: int) -> None:
        self.writer = SummaryWriter(str(folder), purge_step=first, max_queue=1000, flush_secs=5)
        self.events = self.writer._get_file_writer()  # one event per trial is far cheaper than one per number
        if first == 0:
            charts = {
                group: {title: ["Multiline", tags] for title, tags in row.items()} for group, row in LAYOUT.items()
            }
            self.writer.add_custom_scalars(charts)

    def scalars(self, values: Mapping[str, float], trial: int) -> None:
        tagged = {TAGS.get(name, name): value for name, value in values.items() if name in TAGS or "/" in name}
        entries = [Summary.Value(tag=tag, simple_value=value) for tag, value in tagged.items() if math.isfinite(value)]
        self.events.add_summary(Summary(value=entries), trial)

    def image(self, name: str, png: bytes, trial: int) -> None:
        width, height = (int.from_bytes(png[start : start + 4], "big") for start in (16, 20))
        image = Summary.Image(height=height, width=width, colorspace=4, encoded_image_string=png)
        self.events.add_summary(Summary(value=[Summary.Value(tag=f"figures/{name}", image=image)]), trial)

    def results(self, settings: Mapping[str, Any], summary: Mapping[str, Any], trial: int) -> None:
        """The HParams entry. All runs declare the same columns, because TensorBoard reads them from just one."""
        for event in hparams(dict(settings), {f"result/{name}": 0.0 for name in RESULTS}):
            self.events.add_summary(event)
        self.scalars({f"result/{name}": summary[name] for name in RESULTS if summary.get(name) is not None}, trial)

    def close(self) -> None:
        self.writer.close()
