import json
from pathlib import Path

ROOT = Path(__file__).parents[1]


def load_oracle(name):
    """Load values recorded from a reference implementation or evaluator on synthetic input."""
    return json.loads((ROOT / "tests/oracles" / f"{name}.json").read_text())
