"""The generated passages of the README: its headline, and the losses among its limits."""

from benchmarks import markdown
from benchmarks.markdown import paragraph, span
from benchmarks.model import CASES
from benchmarks.models import DEFAULT_MODELS
from benchmarks.page import Passage, was_compiled
from benchmarks.results import Table, rows_of, select

BATCH, SIZE = CASES["train"].batch, 224
EVERYDAY = "[everyday settings](docs/performance.md#everyday-settings)"
SETTINGS = {
    "sgd": "training with SGD, bfloat16 autocast, channels_last",
    "sgd-float16": "training with SGD, float16 autocast, NCHW",
    "sgd-float32": "training with SGD, float32, NCHW",
    "serve": "inference, bfloat16 weights, channels_last",
}
PEERS = {
    "eager": "eager",
    "compile": "`torch.compile`",
    "reduce-overhead": "`torch.compile`, reduce-overhead",
}


def _headline(tables: list[Table]) -> str:
    own = select(
        tables, "models", model=tuple(DEFAULT_MODELS), case=("train", "infer"), batch=(BATCH,),
        size=(SIZE,),
    )  # fmt: skip
    rows = [row for row in rows_of(own) if was_compiled(row)]
    train, infer = ([row for row in rows if row["case"] == case] for case in ("train", "infer"))
    text = []
    if len(train) == len(infer) == len(DEFAULT_MODELS):
        cards = " or ".join(dict.fromkeys(table.machine["card"] for table in own))
        text.append(
            f"At batch {BATCH}, under bfloat16 autocast and in channels_last, on an {cards},"
            f" forward plus backward of {', '.join(DEFAULT_MODELS[:-1])} and"
            f" {DEFAULT_MODELS[-1]} is"
            f" {span((r['speed-up'] for r in train), '.1f')} times as fast as the faster of eager"
            " PyTorch and `torch.compile`, in"
            f" {span((100 * r['memory ratio'] for r in train), '.0f')}% of eager's memory."
            f" Inference is {span((r['speed-up'] for r in infer), '.1f')} times as fast."
        )
    for table in select(tables, "startup", model=("resnet50",), batch=(BATCH,)):
        for row in filter(was_compiled, table.rows):
            text.append(
                f"On an {table.machine['card']}, ResNet-50's first step ends after"
                f" {row['ours']:.1f} seconds, and the compiler's after {row['compile']:.0f}."
            )
    return paragraph(" ".join(text))


def _losses(tables: list[Table]) -> str:
    if not (rows := rows_of(select(tables, "everyday"))):
        return paragraph(
            "`torch.compile` can be faster at small batches, where the host is our limit, and on a"
            " model left in NCHW. `python -m benchmarks everyday` measures by how much."
        )
    shown = [
        {**row, "case": SETTINGS[row["case"]], "over": PEERS[row["over"]]}
        for row in rows
        if row["speed-up"] < 1
    ]
    if not shown:
        return f"No peer is faster in the {EVERYDAY}."
    columns = [("model", "model", ""), ("batch", "batch", ""), ("setting", "case", ""),
               ("fastest peer", "over", ""), ("our relative speed", "speed-up", ".2f")]  # fmt: skip
    lead = f"We are slower in these {EVERYDAY}:"
    return f"{paragraph(lead)}\n\n{markdown.table(columns, shown)}"


PASSAGES: dict[str, Passage] = {"headline": _headline, "losses": _losses}
